cases:
  claude answers:
    inputs: {text: A long text.}
    stubs:
      summary: {output: Short.}
    expect:
      output: {summary: Short., written_by: claude}

  codex takes over when claude is at its limit:
    inputs: {text: A long text.}
    stubs:
      summary: [{error: {kind: rate_limit}}, {output: Short.}]
    expect:
      output: {summary: Short., written_by: codex}

  fails when both are down:
    inputs: {text: A long text.}
    stubs:
      summary: {error: {kind: server}}
    expect:
      error: {node: summary, kind: server}
      nodes:
        summary: {calls: 2}
