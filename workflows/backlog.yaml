# Work through a checklist. Each task gets a fresh conversation, and is merged once it is ticked and the tests pass.
#   sandrun run workflows/backlog.yaml -i backlog=TODO.md -i test="pytest -q"
name: backlog
inputs:
  backlog: {default: TODO.md, description: A Markdown checklist that is committed}
  tasks: {type: integer, default: 20, description: The most tasks to take}
  test: {default: pytest -q, description: A shell command that runs the tests}
  review_against: {default: "", description: "A branch, if a review against it must pass at the end"}
defaults:
  agent: claude
budget: {tokens: 20000000}
env:
  BACKLOG: "{{ inputs.backlog }}"
  TEST: "{{ inputs.test }}"
  OPEN_TASK: '^[[:space:]]*([-*+]|[0-9]+[.)]) +\[ \]'
nodes:
  work:
    repeat: {max: "{{ inputs.tasks }}", until: nodes.left.output == '0'}
    nodes:
      next:
        idempotent: true
        run: |
          test -z "$(git status --porcelain -- "$BACKLOG")" || { echo "Commit $BACKLOG first." >&2; exit 1; }
          grep -m 1 -E "$OPEN_TASK" -- "$BACKLOG" || { echo "$BACKLOG has no line like '- [ ] task'." >&2; exit 1; }
      task:
        worktree: {merge: true, message: "{{ nodes.edit.output }}"}
        repeat: {max: 3}
        nodes:
          edit:
            prompt: |
              Do this one task of the checklist {{ inputs.backlog }} in full, with tests where the project has them.
              Then tick it there, and leave the rest of the list as it is.

              {{ nodes.next.output }}

              Begin your answer with a commit subject for the whole change, on a line of its own.
            check: eval "$TEST"
        check:
          env:
            TICKED: "{{ nodes.next.output | trim | replace('[ ]', '[x]', 1) }}"
            BASE: "{{ worktree.base }}"
          run: |
            grep -qiF -e "$TICKED" -- "$BACKLOG" || { echo "$BACKLOG lacks the line $TICKED" >&2; exit 1; }
            read -r added removed _ < <(git diff --numstat "$BASE" -- "$BACKLOG")
            test "$added" -ge "$removed" || { echo "Lines were taken out of $BACKLOG." >&2; exit 1; }
      left:
        idempotent: true
        run: grep -c -E "$OPEN_TASK" -- "$BACKLOG" || test $? = 1
  review:
    when: inputs.review_against != ''
    uses: review.yaml
    with: {base: "{{ inputs.review_against }}"}
output: "Every task in {{ inputs.backlog }} is done."
