# Three read-only reviews of a branch at once, merged into one report. A blocking finding exits 1.
#   sandrun run workflows/review.yaml -i base=main
name: review
inputs:
  base: {default: main, description: The branch that the change would be merged into}
defaults:
  agent: claude
  permissions: read-only
nodes:
  diff:
    run: [git, diff, --no-color, --end-of-options, "{{ inputs.base }}...HEAD"]
    always_run: true   # On a resume, new commits get a new review.
  nothing-to-review:
    when: nodes.diff.output == ''
    fail: This branch has no commits that {{ inputs.base }} lacks.
  reviews:
    for_each:
      - "correctness: wrong results, unhandled errors, races and missing tests"
      - "security: injection, leaked secrets and missing checks of authority"
      - "maintainability: unclear names, duplication and needless complexity"
    prompt_file: prompts/review.md
    output_schema: schemas/review.json
  findings:
    value: "{{ nodes.reviews.output | map(attribute='findings') | sum(start=[]) | sort(attribute='severity,file') }}"
  report:
    value: |-
      # Review against {{ inputs.base }}
      {% for finding in nodes.findings.output %}
      - **{{ finding.severity }}** {{ finding.file }}:{{ finding.line }}: {{ finding.problem }}
      {%- else %}
      No findings.
      {%- endfor %}
  gate:
    when: "'blocking' in nodes.findings.output | map(attribute='severity')"
    fail: "The review has blocking findings.\n\n{{ nodes.report.output }}"
output: "{{ nodes.report.output }}"
