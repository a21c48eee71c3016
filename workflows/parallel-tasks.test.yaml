x-two-tasks: &two-tasks
  plan: {output: [{title: Type a.py, details: All of it.}, {title: Type b.py, details: All of it.}]}
  implement: {output: Done., files: {"part-{{ index }}.py": typed}}
  implement.check: {}
  diff: {stdout: +typed}
  review: {output: {approved: true, comments: Good.}}

cases:
  merges every task:
    inputs: {goal: Add type hints.}
    stubs: *two-tasks
    expect:
      output: "Merged: Type a.py; Type b.py"

  pays for no review while the tests fail:
    inputs: {goal: Add type hints.}
    stubs:
      <<: *two-tasks
      implement.check: {exit_code: 1, stdout: 1 failed}
    expect:
      error: {type: RepeatLimitError, message: {contains: 1 failed}}
      nodes:
        review: {calls: 0}

  fails on a plan with no tasks:
    inputs: {goal: Add type hints.}
    stubs:
      plan: {output: []}
    expect:
      error: {node: plan, type: OutputError}
