# Plan a change, let a person approve or revise the plan, then implement it and open a pull request.
#   sandrun run workflows/plan-approve.yaml -i task="Add a --version flag" -i test="pytest -q"
name: plan-approve
inputs:
  task: {description: What to change}
  test: {default: pytest -q, description: A shell command that runs the tests}
defaults:
  agent: claude
env:
  BRANCH: plan-{{ run.id }}
  TEST: "{{ inputs.test }}"
nodes:
  branch:
    run: |
      test -z "$(git status --porcelain)" || { echo "Commit or stash your changes first." >&2; exit 1; }
      git switch --create "$BRANCH"
  design:
    repeat: {max: 5, until: nodes.gate.output.choice == 'approve'}
    nodes:
      plan:
        permissions: read-only
        prompt: |
          Read the code that this task concerns, then write a short plan: the files to change and the test
          that will prove it.

          <task>{{ inputs.task }}</task>
          {% if iteration.previous %}
          Your last plan was sent back. Answer with the whole plan, revised.

          <plan>{{ iteration.previous.plan.output }}</plan>
          <review>{{ iteration.previous.gate.output.message }}</review>
          {% endif %}
      gate:   # Without a terminal, the run stops here with exit 3 and prints how to answer.
        ask: "{{ nodes.plan.output }}"
        choices: [approve, revise]
  implement:
    session: {continue: plan}
    prompt: |
      Your plan is approved. {{ nodes.gate.output.message }}
      Carry it out, test included.
      Answer with a description of the whole change, for the pull request.
    check: eval "$TEST"
    repeat: {max: 4}
  commit:
    stdin: "{{ inputs.task }}"
    run: git add --all && { git diff --cached --quiet || git commit --quiet --file=-; }
    idempotent: true   # If you mend the files by hand, a resume checks, commits and pushes them.
  push:
    run: git push --quiet --set-upstream origin "$BRANCH"
    idempotent: true
  pull-request:
    run: [gh, pr, create, "--head={{ env.BRANCH }}", "--title={{ inputs.task.splitlines()[0] }}", --body-file=-]
    stdin: "{{ nodes.implement.output }}\n\n## The approved plan\n\n{{ nodes.plan.output }}"
    idempotent: false   # A resume must not open a second one.
