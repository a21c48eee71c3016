import json

from sandrun.report.terminal import put_text


def schema() -> None:
    """Print the JSON Schema of a workflow file, for editors.

    \b
    Example:
      sandrun schema > sandrun.schema.json
    and as a workflow's first line:
      # yaml-language-server: $schema=sandrun.schema.json
    """
    from sandrun.nodes.registry import KINDS
    from sandrun.workflow.editor_schema import editor_schema

    put_text(json.dumps(editor_schema(KINDS), indent=2))
