x-until-the-plan: &until-the-plan
  issue: {output: {title: Dates are wrong, body: Those before 1970.}}
  branch: {}
  plan: {output: Use a signed number.}

cases:
  opens a pull request once the tests pass:
    inputs: {issue: 42}
    stubs:
      <<: *until-the-plan
      implement:
        - {output: Done., files: {dates.py: wrong}}
        - {output: Seconds are now signed., files: {dates.py: right}}
      implement.check: [{exit_code: 1, stdout: FAILED test_before_1970}, {stdout: 12 passed}]
      commit: {}
      push: {}
      pull-request: {stdout: "https://github.com/example/dates/pull/43"}
    expect:
      output: https://github.com/example/dates/pull/43
      prompts:
        implement#2: {contains: FAILED test_before_1970}
        pull-request: {contains: [--head=issue-42, Seconds are now signed., "Closes #42."]}

  pushes nothing while the tests fail:
    inputs: {issue: 42}
    stubs:
      <<: *until-the-plan
      implement: {output: Done., files: {"try-{{ iteration.number }}.py": wrong}}
      implement.check: {exit_code: 1, stdout: FAILED test_before_1970}
    expect:
      error: {type: RepeatLimitError}
      nodes: {push: pending}

  pushes nothing if the agent changed nothing:
    inputs: {issue: 42}
    stubs:
      <<: *until-the-plan
      implement: {output: Done.}
      implement.check: {stdout: 12 passed}
    expect:
      error: {type: ExpectationError}
      nodes: {push: pending}

  pushes once the review passes:
    inputs: {issue: 42, review_against: release}
    stubs: &reviewed
      <<: *until-the-plan
      implement: {output: Done., files: {dates.py: right}}
      implement.check: {stdout: 12 passed}
      commit: {}
      review/diff: {stdout: +seconds = abs(seconds)}
      review/reviews: {output: {findings: []}}
      push: {}
      pull-request: {stdout: "https://github.com/example/dates/pull/43"}
    expect:
      output: https://github.com/example/dates/pull/43
      prompts:
        review/diff: {contains: release...HEAD}

  pushes nothing after a blocking finding:
    inputs: {issue: 42, review_against: release}
    stubs:
      <<: *reviewed
      review/reviews: {output: {findings: [{severity: blocking, file: dates.py, line: 1, problem: The sign is lost.}]}}
    expect:
      error: {node: review/gate, message: {contains: The sign is lost.}}
      nodes: {push: pending}

  pushes nothing if there is no commit to review:
    inputs: {issue: 42, review_against: release}
    stubs:
      <<: *reviewed
      review/diff: {stdout: ""}
    expect:
      error: {node: review/nothing-to-review}
      nodes: {push: pending}
