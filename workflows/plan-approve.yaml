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
    repeat: {max: 4, until: nodes.test.success}
    expect: {changes: true}
    nodes:
      edit:
        session: {continue: plan}
        allow: ["{{ inputs.test }}"]
        on_denied: warn
        prompt: |
          {% if iteration.previous -%}
          The tests fail. Fix the cause, without weakening a test. The end of their output:
          {{ iteration.previous.test.stdout[-8000:] }}
          {%- else -%}
          Your plan is approved. {{ nodes.gate.output.message }}
          Carry it out, test included. You may run `{{ inputs.test }}`.
          {%- endif %}
          Answer with a description of the whole change, for the pull request.
      test:
        env: {TEST: "{{ inputs.test }}"}
        run: bash -c "$TEST" 2>&1
        on_error: continue
  commit:
    stdin: "{{ inputs.task }}"
    run: git add --all && git commit --quiet --file=-
  push:
    run: git push --quiet --set-upstream origin "$BRANCH"
  pull-request:
    run: [gh, pr, create, "--head={{ env.BRANCH }}", "--title={{ inputs.task.splitlines()[0] }}", --body-file=-]
    stdin: "{{ nodes.edit.output }}\n\n## The approved plan\n\n{{ nodes.plan.output }}"
    idempotent: false   # A resume must not open a second one.
