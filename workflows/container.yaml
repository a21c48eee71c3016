# Let an agent work unattended in a container, and merge its change once the tests pass there.
#   sandrun run workflows/container.yaml -i task="Add a --quiet flag" -i test="npm test"
name: container
inputs:
  task: {description: What to change}
  test: {default: npm test, description: A shell command that exits 0 if the change is good}
defaults:
  agent: claude
sandbox:
  type: podman   # Or docker.
  build: container/Containerfile
worktree: {merge: true}
env:
  TEST: "{{ inputs.test }}"
nodes:
  edit:
    permissions: full
    prompt: |
      {{ inputs.task }}

      Commit your work.
    check: {run: eval "$TEST", timeout: 15m}
    repeat: {max: 3}
