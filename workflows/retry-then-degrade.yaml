# The first timeout fails the run, the harness tries once more, and a second gives the fixed text.
#   sandrun retry workflows/retry-then-degrade.yaml --max-retries 1 -i product="a steel water bottle"
name: retry-then-degrade
inputs:
  product: {description: What to write about}
nodes:
  tagline:
    agent: claude
    model: haiku
    permissions: read-only
    prompt: Write a tagline of at most eight words for {{ inputs.product }}. Answer with the tagline alone.
    timeout: 5s
    on_error:
      after: 2
      fallback: Made to last.
