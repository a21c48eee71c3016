cases:
  revises the plan, then opens a pull request:
    inputs: {task: Add a --version flag}
    stubs:
      branch: {}
      plan: [Edit cli.py., Edit cli.py and test it.]
      gate: [{choice: revise, message: Add a test.}, approve]
      implement: {output: Adds the flag., files: {cli.py: VERSION = 1}}
      implement.check: {}
      commit: {}
      push: {}
      pull-request: {stdout: "https://example.com/pull/1"}
    expect:
      output: https://example.com/pull/1
      prompts:
        plan#2: {contains: <review>Add a test.</review>}
        pull-request: {contains: Edit cli.py and test it.}

  changes nothing before the plan is approved:
    inputs: {task: Add a --version flag}
    stubs:
      branch: {}
      plan: Edit cli.py.
      gate: {unfinished: true}
    expect:
      status: waiting
      nodes:
        implement: {calls: 0}

  gives up after five plans that are sent back:
    inputs: {task: Add a --version flag}
    stubs:
      branch: {}
      plan: Edit cli.py.
      gate: {choice: revise, message: Try again.}
    expect:
      error: {type: RepeatLimitError, node: design}
      nodes:
        plan: {calls: 5}
        implement: {calls: 0}
