# The commands that read the checklist really run, so these cases test them too.
x-two-tasks: &two-tasks
  files: {TODO.md: "- [ ] one\n- [ ] two\n"}
  real: [next, task.check, left]
x-good-work: &good-work
  edit:
    - {output: Do one, files: {TODO.md: "- [x] one\n- [ ] two\n"}}
    - {output: Do two, files: {TODO.md: "- [x] one\n- [x] two\n"}}
  edit.check: {stdout: 12 passed}

cases:
  goes on until every task is ticked:
    <<: *two-tasks
    stubs: *good-work
    expect:
      output: Every task in TODO.md is done.
      prompts:
        edit#1: {contains: "- [ ] one"}
        edit#2: {contains: "- [ ] two"}

  takes no further task while the tests fail:
    <<: *two-tasks
    stubs:
      edit: {output: Do one, files: {TODO.md: "- [x] one\n- [x] two\n"}}
      edit.check: {exit_code: 1, stdout: 1 failed}
    expect:
      error: {type: RepeatLimitError, node: task, message: {contains: 1 failed}}
      nodes:
        edit: {calls: 3}

  does not believe an agent that ticks nothing:
    <<: *two-tasks
    stubs:
      edit: {output: All is done., files: {app.py: changed}}
      edit.check: {stdout: 12 passed}
    expect:
      error: {message: {contains: All is done.}}
      prompts:
        edit#1#2: {contains: "TODO.md lacks the line - [x] one"}

  pays for nothing without an open task:
    <<: *two-tasks
    files: {TODO.md: "Some day, tidy up.\n"}
    expect:
      error: {node: next}
      nodes:
        edit: {calls: 0}

  has the new commits reviewed:
    <<: *two-tasks
    inputs: {review_against: release}
    stubs: &reviewed
      <<: *good-work
      review/diff: {stdout: +os.system(name)}
      review/reviews: {output: {findings: []}}
    expect:
      output: Every task in TODO.md is done.
      prompts:
        review/diff: {contains: release...HEAD}

  fails on a blocking finding:
    <<: *two-tasks
    inputs: {review_against: release}
    stubs:
      <<: *reviewed
      review/reviews: {output: {findings: [{severity: blocking, file: a.py, line: 3, problem: Injection.}]}}
    expect:
      error: {node: review/gate}

  fails if there is no commit to review:
    <<: *two-tasks
    inputs: {review_against: release}
    stubs:
      <<: *reviewed
      review/diff: {stdout: ""}
    expect:
      error: {node: review/nothing-to-review}
