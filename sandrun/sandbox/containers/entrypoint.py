"""The shell script that is a container's first process, and the one that it reads its command from."""

import re
import shlex

from sandrun.errors import SandboxError
from sandrun.process.protocol import GRACE_SECONDS, SCRIPT, STATUS
from sandrun.process.spawn import Command, encoded, refuse_nul
from sandrun.sandbox.spec import PROXY_NAMES

SHELL = "/bin/sh"
FOLDER = "/run/sandrun"
PROXY_VARIABLES = (*PROXY_NAMES, *map(str.upper, PROXY_NAMES))
"""Docker is given these empty, so that it fills in nothing. The script unsets them."""
_SCRIPT = f"{FOLDER}/{SCRIPT}"
_STATUS = f"{FOLDER}/{STATUS}"

# `kill -1` reaches every process in sight, so it runs only in a namespace of its own. The script holds secrets, and is
# emptied once read. The command stays in the foreground, as a shell makes a background job ignore Ctrl-C.
# Input that it leaves unread is drained, or the engine would reset the connection and lose output.
ENTRYPOINT = f"""
[ $$ = 1 ] || {{ echo 'sandrun needs a container with a process namespace of its own' >&2; exit 1; }}
trap sandrun_told=1 TERM; trap : INT QUIT HUP
echo started > {_STATUS} && . {_SCRIPT} && : > {_SCRIPT} || exit 1
exec 3>&2 2>/dev/null
(sandrun_command 2>&3 3>&-)
sandrun_code=$?
read -r sandrun_status < {_STATUS}
[ "$sandrun_status" != started ] || echo $sandrun_code > {_STATUS}
[ "$sandrun_told" ] || {{ kill -TERM -1; kill -CONT -1; }}
sandrun_waits=0
while kill -0 -1 && [ $((sandrun_waits += 1)) -le {GRACE_SECONDS * 20:.0f} ]; do sleep 0.05; done
[ ! "$sandrun_has_input" ] || cat >/dev/null
exit 0
"""
TERMINATE = "kill -TERM 1; kill -TERM -1; kill -CONT -1"


def script_for(command: Command) -> bytes:
    """Writes the script that runs `command`.

    It sets the variables itself. The engine never sees them, so they are in no command line and cannot steer it.
    """
    refuse_nul(command.argv, command.env)
    for name in command.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise SandboxError(f"a container cannot be given a variable named `{name}`", retryable=False)
    lines = [f"cd {shlex.quote(str(command.cwd))} || {{ echo folderless > {_STATUS}; exit; }}", "unset OLDPWD"]
    lines += [f'[ "${name}" ] || unset {name}' for name in PROXY_VARIABLES]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in command.env.items() if name != "PWD"]
    program = command.argv[0]
    if "/" not in program:
        lines += [f"command -v -- {shlex.quote(program)} >/dev/null || {{ echo missing > {_STATUS}; exit; }}"]
    lines.append(f"exec {shlex.join(command.argv)}")
    # As one function, it runs whole or not at all, even if the file is emptied while it is read.
    lines = ["sandrun_command() {", *lines, "}\n"]
    if command.stdin:
        lines.insert(0, "sandrun_has_input=1")
    return encoded("\n".join(lines))
