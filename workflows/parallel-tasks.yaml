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
    # A failed test, a rejection or a conflict each start another round. Only work that passes as merged lands.
    repeat: {max: 3, until: nodes.review.output.approved}
    nodes:
      implement:
        prompt: |
          Do this task and nothing else: {{ item.title }}

          {{ item.details }}
          {% if iteration.previous and iteration.previous.review.success %}
          You have begun already. The reviewer says: {{ iteration.previous.review.output.comments }}
          {% endif %}
        check: eval "$TEST"
      diff:
        idempotent: true
        env: {BASE: "{{ worktree.base }}"}
        run: |
          git diff --no-color "$BASE"
          git ls-files -z --others --exclude-standard |   # New files. `git diff` exits 1 for each.
            xargs -0 -I FILE git diff --no-color --no-index -- /dev/null FILE || true
      review:
        permissions: read-only
        prompt: |
          Review this change. Approve it only if it does the whole task.

          <task>{{ item.title }}: {{ item.details }}</task>
          <diff>{{ nodes.diff.output }}</diff>
        output_schema:
          type: object
          required: [approved, comments]
          properties: {approved: {type: boolean}, comments: {type: string}}
output: "Merged: {{ nodes.plan.output | map(attribute='title') | join('; ') }}"
