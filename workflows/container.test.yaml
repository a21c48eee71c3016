cases:
  answers with the agent's summary once the tests pass:
    inputs: {task: Add a --quiet flag.}
    stubs:
      edit: {output: Added the flag., files: {cli.js: quiet}}
      edit.check: {stdout: 12 passed}
    expect:
      output: Added the flag.
      prompts:
        edit: {contains: npm test}

  fails when the tests do:
    inputs: {task: Add a --quiet flag.}
    stubs:
      edit: {output: Added the flag., files: {cli.js: quiet}}
      edit.check: {exit_code: 1, stdout: 1 failed}
    expect:
      error: {type: RepeatLimitError, message: {contains: 1 failed}}
