cases:
  gives the agent's tagline:
    inputs: {product: a bottle}
    stubs:
      tagline: {output: Cold all day.}
    expect:
      output: Cold all day.

  a first timeout fails the run:
    inputs: {product: a bottle}
    stubs:
      tagline: {error: {type: NodeTimeoutError}}
    expect:
      error: {type: NodeTimeoutError}

  the last attempt gives the fixed text:
    inputs: {product: a bottle}
    last_attempt: true
    stubs:
      tagline: {error: {type: NodeTimeoutError}}
    expect:
      output: Made to last.
      nodes:
        tagline: {handled: fallback}
