x-issues: &issues
  issues:
    output:
      - {number: 14, title: Dates are wrong, body: Those before 1970.}
      - {number: 15, title: Make it faster, body: Much faster.}
x-fixes: &fixes
  issue: {output: Fixed., files: {"fix-{{ item.number }}.py": "try {{ iteration.number }}"}}
  issue.check: {stdout: 12 passed}

cases:
  lands each issue:
    stubs: {<<: [*issues, *fixes]}
    expect:
      prompts:
        issue[14]: {contains: Those before 1970.}
      nodes:
        issue: {calls: 2}
        comment: {calls: 0}

  comments on an issue that it cannot fix, and lands the rest:
    stubs:
      <<: [*issues, *fixes]
      issue.check[15]: {exit_code: 1, stdout: FAILED test_speed}
      comment: {}
    expect:
      nodes:
        issue[14]: succeeded
        issue[15]: {calls: 3}
        comment: {calls: 1}

  gives nothing up at a usage limit:
    stubs:
      <<: *issues
      issue: {error: {kind: rate_limit}}
    expect:
      error: {kind: rate_limit}
      nodes:
        comment: {calls: 0}
