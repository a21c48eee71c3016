# Edit, test, and show the agent what still fails, until the tests pass.
#   sandrun run workflows/fix-until-green.yaml -i task="Dates before 1970 are parsed wrongly" -i test="pytest -q"
name: fix-until-green
inputs:
  task: {description: What is wrong}
  test: {default: pytest -q, description: A shell command that exits 0 once it is fixed}
defaults:
  agent: claude
env:
  TEST: "{{ inputs.test }}"
nodes:
  fix:
    prompt_file: prompts/fix.md
    check: {run: eval "$TEST", timeout: 15m}
    protect: true   # It may add tests, but not change those that are there.
    repeat: {max: 5, patience: 2}
output: "`{{ inputs.test }}` passes."
