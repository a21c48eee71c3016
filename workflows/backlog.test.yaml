cases:
  goes on until the agent says that all is done:
    stubs:
      clean-tree: {}
      task:
        - {output: Do the first task, files: {TODO.md: "- [x] one\n- [ ] two\n"}}
        - {output: "Do the second task\n\n<promise>COMPLETE</promise>", files: {TODO.md: "- [x] one\n- [x] two\n"}}
      commit: {}
    expect:
      output: Every task in TODO.md is done.
      nodes:
        task: {calls: 2}
      prompts:
        commit: {contains: Do the second task, not_contains: "<promise>"}

  gives up on an agent that changes nothing:
    stubs:
      clean-tree: {}
      task: {output: I will look into it.}
      commit: {}
    expect:
      error: {type: RepeatLimitError, message: {contains: unchanged}}
      nodes:
        task: {calls: 2}

  does not start beside uncommitted changes:
    stubs:
      clean-tree: {exit_code: 1, stderr: Commit or stash your changes first.}
    expect:
      error: {node: clean-tree}
      nodes: {task: pending}

  has the new commits reviewed:
    inputs: {review_against: release}
    stubs: &reviewed
      clean-tree: {}
      task: {output: "Do the task\n\n<promise>COMPLETE</promise>", files: {TODO.md: "- [x] one\n"}}
      commit: {}
      review/diff: {stdout: +os.system(name)}
      review/reviews: {output: {findings: []}}
    expect:
      output: Every task in TODO.md is done.
      prompts:
        review/diff: {contains: release...HEAD}

  fails on a blocking finding:
    inputs: {review_against: release}
    stubs:
      <<: *reviewed
      review/reviews: {output: {findings: [{severity: blocking, file: a.py, line: 3, problem: Injection.}]}}
    expect:
      error: {node: review/gate}

  fails if there is no commit to review:
    inputs: {review_against: release}
    stubs:
      <<: *reviewed
      review/diff: {stdout: ""}
    expect:
      error: {node: review/nothing-to-review}
