x-case: &case
  inputs: {question: "Can I get a refund?", articles: help-articles}
  env: {TICKETS_URL: "https://tickets.example.com/new"}

cases:
  replies and files a ticket:
    <<: *case
    stubs:
      retrieve: {stdout: Refunds are given within 30 days.}
      reply: {output: {text: yes u can, confidence: 0.9}}
      tidy: {output: "Yes, you can."}
      ticket: {output: {id: 7}}
    expect:
      output: {reply: "Yes, you can.", needs_review: false, ticket_filed: true}
      prompts:
        reply: {contains: within 30 days}

  still replies when all that may fail does:
    <<: *case
    stubs:
      retrieve: {}
      reply: {output: {text: yes u can}}
      tidy: {error: {kind: rate_limit}}
      ticket: {error: {kind: server}}
    expect:
      output: {reply: yes u can, needs_review: true, ticket_filed: false}

  files no ticket without a reply:
    <<: *case
    stubs:
      retrieve: {}
      reply: {output: I cannot help with that.}
    expect:
      error: {node: reply, type: OutputError}
      nodes: {ticket: pending}
