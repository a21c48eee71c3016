# One task a round, each in a fresh conversation and its own commit, until the agent says that none is left.
#   sandrun run workflows/backlog.yaml -i backlog=TODO.md -i tasks=5
name: backlog
inputs:
  backlog: {default: TODO.md, description: A Markdown checklist}
  tasks: {type: integer, default: 20, description: The most tasks to take}
  test: {default: pytest -q, description: The command that runs the tests}
  review_against: {default: "", description: "A branch, if a review against it must pass at the end"}
defaults:
  agent: claude
budget: {tokens: 20000000}
nodes:
  # Each round commits all that differs, so none of it may be yours.
  clean-tree:
    run: test -z "$(git status --porcelain)" || { echo "Commit or stash your changes first." >&2; exit 1; }
  work:
    repeat: {max: "{{ inputs.tasks }}", patience: 2}
    nodes:
      task:
        allow: ["{{ inputs.test }}"]
        on_denied: warn
        prompt: |
          {{ inputs.backlog }} is a checklist. Take the first task that is not ticked and do it in full,
          with tests where the project has them; you may run `{{ inputs.test }}`. Then tick it. Do only that one task.

          Begin your answer with a commit subject for the change, on a line of its own.
          If every task is now ticked, end your answer with a line that holds only <promise>COMPLETE</promise>
          and nothing else.
      commit:
        stdin: "{{ nodes.task.output | replace('<promise>COMPLETE</promise>', '') }}"
        run: |
          git add --all
          git diff --cached --quiet || git commit --quiet --file=-
  review:
    when: inputs.review_against != ''
    uses: review.yaml
    with: {base: "{{ inputs.review_against }}"}
output: "Every task in {{ inputs.backlog }} is done."
