# Edit, test, and show the agent what still fails, until the tests pass.
#   sandrun run workflows/fix-until-green.yaml -i task="Dates before 1970 are parsed wrongly" -i test="pytest -q"
name: fix-until-green
inputs:
  task: {description: What is wrong}
  test: {default: pytest -q, description: A shell command that exits 0 once it is fixed}
defaults:
  agent: claude
nodes:
  fix:
    repeat: {max: 5, until: nodes.test.success, patience: 2}
    nodes:
      edit:
        prompt_file: prompts/fix.md
        allow: ["{{ inputs.test }}"]
        on_denied: warn   # It may run no other command, and goes on without.
      test:
        env: {TEST: "{{ inputs.test }}"}
        run: bash -c "$TEST" 2>&1
        timeout: 15m
        on_error: continue
output: "`{{ inputs.test }}` passes."
