# A planner splits a goal into tasks. Each is implemented and reviewed in a worktree of its own, then merged.
#   sandrun run workflows/parallel-tasks.yaml -i goal="Add type hints to every module" -i test="pytest -q"
name: parallel-tasks
inputs:
  goal: {description: What is to be done}
  test: {default: pytest -q, description: A shell command that runs the tests}
defaults:
  agent: claude
env:
  TEST: "{{ inputs.test }}"
nodes:
  plan:
    permissions: read-only
    prompt: |
      Split this goal into at most eight tasks that different people could do at the same time. No two tasks may
      change the same file. Give each a title that would do as a commit subject, and all the details that it needs.

      {{ inputs.goal }}
    output_schema:
      type: array
      minItems: 1
      maxItems: 8
      items:
        type: object
        required: [title, details]
        properties: {title: {type: string}, details: {type: string}}

  task:
    for_each: nodes.plan.output
    worktree:
      message: "{{ item.title }}"
      merge: true
    repeat: {max: 3, until: nodes.review.output.approved and nodes.test.success}
    nodes:
      implement:
        allow: ["{{ inputs.test }}"]
        on_denied: warn   # It may run no other command, and goes on without.
        expect: {changes: true}
        prompt: |
          Do this task and nothing else: {{ item.title }}

          {{ item.details }}

          You may run `{{ inputs.test }}`.
          {% if iteration.previous %}
          You have begun already. The reviewer says: {{ iteration.previous.review.output.comments }}
          The end of the tests' output: {{ iteration.previous.test.stdout[-4000:] }}
          {% endif %}
      test:
        run: bash -c "$TEST" 2>&1
        on_error: continue
      diff:
        env: {BASE: "{{ worktree.base }}"}
        run: git add --intent-to-add . && git diff --no-color "$BASE"
      review:
        permissions: read-only
        prompt: |
          Review this change. Approve it only if it does the whole task and nothing else.

          <task>{{ item.title }}: {{ item.details }}</task>
          <diff>{{ nodes.diff.output }}</diff>
        output_schema:
          type: object
          required: [approved, comments]
          properties: {approved: {type: boolean}, comments: {type: string}}

  # Changes that pass one by one may still fail together.
  test-together:
    run: bash -c "$TEST" 2>&1
output: "Merged: {{ nodes.plan.output | map(attribute='title') | join('; ') }}"
