# `echo` answers with its prompt, so this runs with no account. Add `--agent claude` to make it real.
name: hello
inputs:
  name: {default: world, description: Whom to greet}
defaults:
  agent: echo
  permissions: read-only
nodes:
  today:
    run: date +%A
    idempotent: true   # It does no harm if a resume runs it again.
  greet:
    prompt: Say hello to {{ inputs.name }} in one sentence, and wish them a good {{ nodes.today.output }}.
