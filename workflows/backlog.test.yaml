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
