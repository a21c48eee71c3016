cases:
  answers with the agent's summary once the tests pass:
    inputs: {task: Add a --quiet flag.}
    stubs:
      edit: {output: Added the flag., files: {cli.js: quiet}}
      test: {stdout: 12 passed}
    expect:
      output: Added the flag.
      prompts:
        edit: {contains: Check your work with `npm test`}

  fails when the tests do:
    inputs: {task: Add a --quiet flag.}
    stubs:
      edit: {output: Added the flag., files: {cli.js: quiet}}
      test: {exit_code: 1, stdout: 1 failed}
    expect:
      error: {type: CommandError, node: test}
