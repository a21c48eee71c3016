# If claude is down or at its limit, codex answers in its place, and later nodes do not need to know which did.
#   sandrun run workflows/backup-model.yaml -i text=@README.md
name: backup-model
inputs:
  text: {description: The text to summarise}
defaults:
  permissions: read-only
nodes:
  summary:
    agent: [claude, codex]
    stall_timeout: 10s   # There is a backup, so do not sit through claude's own retries.
    prompt: |
      Summarise the text below in three sentences, for a reader who will not see the original.

      <text>{{ inputs.text }}</text>
output:
  summary: "{{ nodes.summary.output }}"
  written_by: "{{ nodes.summary.agent }}"
