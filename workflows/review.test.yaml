cases:
  passes with no findings:
    stubs:
      diff: {stdout: +total = a + b}
      reviews: {output: {findings: []}}
    expect:
      output: {contains: No findings.}
      nodes:
        reviews: {calls: 3}

  a blocking finding fails the run:
    stubs:
      diff: {stdout: +os.system(name)}
      reviews: {output: {findings: []}}
      reviews[1]: {output: {findings: [{severity: blocking, file: a.py, line: 3, problem: Injection.}]}}
    expect:
      error: {node: gate, message: {contains: "a.py:3: Injection."}}

  an empty diff is not reviewed:
    stubs:
      diff: {stdout: ""}
    expect:
      error: {node: nothing-to-review}
