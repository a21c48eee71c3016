x-two-tasks: &two-tasks
  plan: {output: [{title: Type a.py, details: All of it.}, {title: Type b.py, details: All of it.}]}
  implement: {output: Done., files: {"part-{{ index }}.py": typed}}
  test: {}
  diff: {stdout: +typed}
  review: {output: {approved: true, comments: Good.}}

cases:
  merges every task:
    inputs: {goal: Add type hints.}
    stubs:
      <<: *two-tasks
      test-together: {}
    expect:
      output: "Merged: Type a.py; Type b.py"

  fails when the tasks pass only one by one:
    inputs: {goal: Add type hints.}
    stubs:
      <<: *two-tasks
      test-together: {exit_code: 1, stdout: 1 failed}
    expect:
      error: {node: test-together}

  fails on a plan with no tasks:
    inputs: {goal: Add type hints.}
    stubs:
      plan: {output: []}
    expect:
      error: {node: plan, type: OutputError}
