x-all-goes-well: &all-goes-well
  issues:
    output:
      - {number: 14, title: Dates are wrong, body: Those before 1970.}
      - {number: 15, title: Make it faster, body: Much faster.}
  fix: {output: Seconds are now signed., files: {"fix-{{ item.number }}.py": "try {{ iteration.number }}"}}
  fix.check: {stdout: 12 passed}
  push: {}
  pull-request: {stdout: "https://github.com/example/dates/pull/43"}

cases:
  opens a pull request for each issue:
    stubs: *all-goes-well
    expect:
      prompts:
        push[14]: {contains: fix/14}
        pull-request[15]: {contains: [--head=fix/15, Seconds are now signed., "Closes #15."]}

  comments on an issue that it cannot fix, and pushes nothing for it:
    stubs:
      <<: *all-goes-well
      fix.check[15]: {exit_code: 1, stdout: FAILED test_speed}
      comment: {}
    expect:
      nodes:
        push: {calls: 1}
        comment[15]: {calls: 1}

  opens no pull request for a branch that was not pushed:
    stubs:
      <<: *all-goes-well
      push[14]: {exit_code: 1, stderr: Permission denied}
    expect:
      error: {node: "push[14]"}
      nodes:
        pull-request: {calls: 1}
