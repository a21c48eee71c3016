"""An agent that does what the first paragraph of its prompt says, as a shell script."""

_SCRIPT = """
    prompt=$(cat); printf '%s\\n' "$prompt" > "$SIDE/prompt"
    said=$(printf '%s\\n' "$prompt" | sed '/^$/q' | bash -e)
    echo "${said:-done}"
"""
SHELL_AGENT = {"shell": {"command": ["bash", "-ec", _SCRIPT]}}


def agent(script, **keys):
    return {"agent": "shell", "prompt": script, **keys}


def workflow(nodes, **top):
    return {"providers": SHELL_AGENT, **top, "nodes": nodes}


def last_prompt(project):
    return (project.side / "prompt").read_text()


def fail_after(project, **nodes):
    """Runs `nodes`, then a gate that fails only this once. Returns their marks."""
    project.run(workflow({**nodes, "gate": {"run": "switch go"}})).exits(1)
    project.flip("go")
    return project.take_marks()


def user(project, script):
    project.shell(f"set -e; {script}").exits(0)
