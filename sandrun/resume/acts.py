"""An act is a node whose effect lies outside the machine, so a resume must not repeat it unasked."""

import re

from sandrun.errors import ResumeError
from sandrun.text import some
from sandrun.workflow.graph import GraphNode

_OPTIONS = r"(?:\s+-\S+(?:\s+[^-\s]\S*)?)*"
_PUBLISHING = "|".join(
    rf"(?:{programs}){_OPTIONS}\s+(?:{rest})(?![\w-])"
    for programs, rest in (
        ("git", r"push|send-email|(?:lfs|subtree)\s+push"),
        ("gh|glab", r"\S+\s+(?:create|comment|note|merge|close|reopen|edit|review|ready|upload|delete)|workflow\s+run"),
        ("gh|glab", r"api\s(?!.*graphql)(?:.*\s)?(?:-[fF]|--field|--raw-field|--input)"),
        ("npm|pnpm|yarn|bun|cargo|poetry|uv|pdm|hatch|flit|dotnet nuget|gradle|gradlew", "publish"),
        ("twine", "upload"),
        ("docker|podman|helm|gem|nuget", r"(?:image\s+)?push"),
        ("mvn|mvnw|fly|flyctl|netlify|firebase|wrangler|vercel|serverless", "deploy"),
        ("kubectl|terraform|tofu", "apply"),
    )
)
_WRITING_METHOD = r"(?:-X|--request|--method)[\s=]*['\"]?(?i:post|put|patch|delete)"
_POSTING = (
    rf"(?:curl|wget|gh\s+api)\s(?:.*\s)?{_WRITING_METHOD}|wget\s(?:.*\s)?--post-(?:data|file)"
    r"|curl\s(?!(?:.*\s)?(?:-G|--get)\b)(?:.*\s)?(?:-[sSfLkiv]*[dFT]|--(?:data|json|form|upload-file))"
    r"|https?\s+(?:POST|PUT|PATCH|DELETE)\b|sendmail\b|mailx?\s+-s"
)


def is_act(node: GraphNode) -> bool:
    """Tells whether the node is not idempotent. A command that does not say is judged by its script."""
    script = node.spec.script
    if script and node.says_idempotent is None:
        return plainly_acts(script)
    return not node.spec.idempotent


def plainly_acts(script: str) -> bool:
    """Tells whether the script has a command that is known to post, push or publish."""
    return _has_command(script, f"{_PUBLISHING}|{_POSTING}")


def pushes_its_branch(script: str) -> bool:
    """Tells whether the script has a plain `git push`, in its own repository and not of tags or a deletion."""
    return _has_command(script, r"git\s+push(?![\w-])(?!.*(?:--tags|--delete))")


def _has_command(script: str, pattern: str) -> bool:
    joined_lines = script.replace("\\\n", " ")
    without_comments = re.sub(r"(?m)(?:^|\s)#.*", "", joined_lines)
    commands = re.split(r"[\n;|]|&&", without_comments)
    return any(
        re.search(rf"(?<![\w.-])(?:{pattern})", command[:2000])
        for command in commands
        if "--dry-run" not in command and not re.match(r"\s*(?:echo|printf|grep)\s[^`(]*$", command)
    )


def second_act_refusal(paths: list[str], afresh: str) -> ResumeError:
    return ResumeError(
        f"another attempt would repeat {some(paths)}, which may have acted already and is not idempotent; "
        f"check what it did, then pass --force to repeat it (or give it `idempotent: true`), or {afresh}"
    )


def must_act_once(node: GraphNode) -> bool:
    return not (node.spec.idempotent or any(each.spec.always_run for each in node.lineage))


def is_reaction(node: GraphNode) -> bool:
    """Tells whether the node is in `finally` or a `then: stop` branch.

    Such a node runs after each ending, so only a second run for the same ending is a repeat.
    """
    return any(each.section == "finally" or _is_in_stop_branch(each) for each in node.lineage)


def _is_in_stop_branch(node: GraphNode) -> bool:
    return node.section == "branch" and node.parent is not None and node.parent.spec.strategy is None
