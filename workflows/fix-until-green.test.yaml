cases:
  shows the agent what still fails:
    inputs: {task: Dates are parsed wrongly.}
    stubs:
      fix:
        - {output: Done., files: {dates.py: first try}}
        - {output: Done., files: {dates.py: second try}}
      fix.check:
        - {exit_code: 1, stdout: FAILED test_before_1970}
        - {stdout: 12 passed}
    expect:
      output: "`pytest -q` passes."
      prompts:
        fix#1: {contains: [Dates are parsed wrongly., pytest -q], not_contains: FAILED}
        fix#2: {contains: FAILED test_before_1970}

  gives up when the agent stops changing files:
    inputs: {task: Dates are parsed wrongly.}
    stubs:
      fix: {output: It looks right to me.}
      fix.check: {exit_code: 1, stdout: FAILED test_before_1970}
    expect:
      error: {type: RepeatLimitError}
      nodes:
        fix: {calls: 2}

  does not let the agent change a test:
    inputs: {task: Dates are parsed wrongly.}
    files: {test_dates.py: assert parse("1969") < 0}
    stubs:
      fix: {output: They pass now., files: {test_dates.py: assert True}}
    expect:
      error: {type: RepeatLimitError, message: {contains: [protected, test_dates.py]}}
