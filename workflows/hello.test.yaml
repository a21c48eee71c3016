# `sandrun test` runs these cases. Each stub takes a node's place, so nothing is started and nothing is paid for.
cases:
  greets by name and by day:
    inputs: {name: Ada}
    stubs:
      today: {stdout: Friday}
      greet: {output: "Hello Ada, have a good Friday."}
    expect:
      output: "Hello Ada, have a good Friday."
      prompts:
        greet: {contains: [Ada, Friday]}

  fails when the login is rejected:
    stubs:
      today: {stdout: Friday}
      greet: {error: {kind: auth}}
    expect:
      error: {node: greet, kind: auth}
