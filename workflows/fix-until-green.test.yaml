cases:
  shows the agent what still fails:
    inputs: {task: Dates are parsed wrongly.}
    stubs:
      edit:
        - {output: Done., files: {dates.py: first try}}
        - {output: Done., files: {dates.py: second try}}
      test:
        - {exit_code: 1, stdout: FAILED test_before_1970}
        - {stdout: 12 passed}
    expect:
      output: "`pytest -q` passes."
      prompts:
        edit#1: {contains: Dates are parsed wrongly., not_contains: still fail}
        edit#2: {contains: FAILED test_before_1970}

  gives up when the agent stops changing files:
    inputs: {task: Dates are parsed wrongly.}
    stubs:
      edit: {output: It looks right to me.}
      test: {exit_code: 1, stdout: FAILED test_before_1970}
    expect:
      error: {type: RepeatLimitError}
      nodes:
        edit: {calls: 2}
