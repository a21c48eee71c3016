"""A backlog whose items say what the agent is to do, as a shell script. Each call costs $0.25."""

import json

from tests.support.agents import fake_claude

_CLAUDE = """
    import subprocess
    key, _, script = prompt.partition("\\n\\n")[0].partition(": ")
    subprocess.run(["mark", key])
    if switch(f"limit-{key}"):
        emit(type="rate_limit_event", rate_limit_info={"status": "rejected", "resetsAt": int(time.time()) + 3600})
        emit(type="assistant", error="rate_limit", message={"content": []})
        fail("You have hit your limit")
    if switch(f"outage-{key}"):
        fail("API Error: 503", 503)
    tool()
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    fail(done.stderr or "It broke.") if done.returncode else answer(done.stdout or f"Fixed {key}.")
"""
LIST = {"run": 'cat "$SIDE/list"', "output_schema": {"type": "array"}, "always_run": True}
AGENT = {"agent": "claude", "prompt": "{{ item.number }}: {{ item.do }}"}
EACH = {"for_each": "nodes.issues.output", "once_per": "item.number", "max_parallel": 1}
CHECK = "test ! -e bad || switch lenient"
LANDING = {**AGENT, "check": CHECK, "repeat": {"max": 2}, "worktree": {"merge": "main"}}
HOPELESS = "date +%N >> bad"


class Backlog:
    def __init__(self, project):
        self.project = project
        fake_claude(project, _CLAUDE)
        self.define(LANDING)

    def define(self, node, **after):
        self.project.write("flow.yaml", {"nodes": {"issues": LIST, "issue": {**EACH, **node}, **after}})

    def list(self, *easy, **scripts):
        """A keyword such as `n8` gives what the agent does for the item 8. An easy item gets a file of its own."""
        todo = {key: f"echo fixed > {key}.txt" for key in easy} | {int(name[1:]): do for name, do in scripts.items()}
        self.set_list([{"number": key, "title": f"Issue {key}", "do": todo[key]} for key in sorted(todo)])

    def set_list(self, items):
        (self.project.side / "list").write_text(json.dumps(items))

    def run(self, *flags, command="run", **options):
        return self.project.sandrun(command, "flow.yaml", "--json", "--no-breaker", *flags, **options)

    def start(self):
        return self.project.start("sandrun", "run", "flow.yaml", "--json")

    def items(self, *flags):
        return self.project.sandrun("items", "flow.yaml", *flags)

    @property
    def entries(self):
        return {each["key"]: each for each in self.items("--json").exits(0).json["items"]}

    @property
    def states(self):
        return {key: each["state"] for key, each in self.entries.items()}

    @property
    def memory_file(self):
        (file,) = self.project.home.glob("backlogs/*.sqlite")
        return file

    def calls(self):
        """The keys of the calls, and any other marks, since this was last asked."""
        return " ".join(self.project.take_marks())

    def unflip(self, name):
        (self.project.side / name).unlink()
