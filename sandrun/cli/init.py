"""`init` and `guide`: the commands that help to write a first workflow."""

import re
import shlex
import shutil
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sandrun.errors import UsageError
from sandrun.providers.registry import CLIS
from sandrun.report.terminal import one_line, put_text
from sandrun.text import suggest, to_bytes

_EXAMPLES = Path(__file__).parent.with_name("examples")


def _names() -> list[str]:
    return sorted(path.stem for path in _EXAMPLES.glob("*.yaml") if not path.stem.endswith(".test"))


def init(
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="By default workflow.yaml, or NAME.yaml.", readable=False)
    ] = None,
    template: Annotated[
        str | None, Option("--template", "-t", metavar="NAME", help="An example to copy.", autocompletion=_names)
    ] = None,
    lists: Annotated[bool, Option("--list", help="List the examples.")] = False,
) -> None:
    """Write a starter workflow, or copy an example. Nothing is overwritten.

    \b
    Examples:
      sandrun init
      sandrun init ci/review.yaml --template review
    """
    if lists:
        for name in _names():
            put_text(f"{name:<20}{_text_of(name).splitlines()[0].removeprefix('# ')}")
        return
    name = (template or "hello").removesuffix(".yaml")
    if name not in _names():
        raise UsageError(f"there is no template `{name}`; {suggest(name, _names())}")
    default_name = f"{name}.yaml" if template else "workflow.yaml"
    if file is None:
        file = Path(default_name)
    elif file.is_dir():
        file /= default_name
    written = _write_new(_files_of(name, file), file)
    put_text(f"Wrote {', '.join(map(str, written))}.")
    put_text(_next_steps(name, shlex.quote(str(file))))


def _text_of(name: str) -> str:
    return (_EXAMPLES / f"{name}.yaml").read_text("utf-8")


def _named_by(file: Path) -> list[Path]:
    """Finds the workflows, prompts, schemas and folders that a file names, and those that they name in turn."""
    examples = [path for path in _EXAMPLES.rglob("*") if path.is_file()]
    found = [file]
    for each in found:  # The list grows while it is read.
        text = each.read_text("utf-8")
        named = {(each.parent / word).resolve() for word in re.findall(r"[\w./-]+", text)}
        for path in examples:
            is_in_named_folder = f"workflows/{path.parent.name}" in text
            if path not in found and (path.resolve() in named or is_in_named_folder):
                found.append(path)
    return sorted(found[1:])


def _files_of(name: str, file: Path) -> dict[Path, bytes]:
    """Returns the content of the workflow and of the files that it needs, each workflow with its cases."""
    example = _EXAMPLES / f"{name}.yaml"
    places = {example: file}
    for path in _named_by(example):
        places[path] = file.parent / path.relative_to(_EXAMPLES)
    for path, place in list(places.items()):
        cases = path.with_suffix(".test.yaml")
        if path.suffix == ".yaml" and cases.exists():
            places[cases] = place.with_name(f"{place.stem}.test.yaml")
    if len(set(places.values())) < len(places):
        raise UsageError(f"`{name}` uses a file that is named like {file}; choose another name")

    def new_place(mention: re.Match[str]) -> str:
        place = file.parent / mention[1]
        if mention[1] == example.name:
            place = file
        return one_line(shlex.quote(str(place)), 4096)

    # A workflow's first lines say how to run it from the folder of examples.
    return {
        place: to_bytes(re.sub(r"workflows/([\w.-]+)", new_place, path.read_text("utf-8")))
        for path, place in places.items()
    }


def _write_new(files: dict[Path, bytes], workflow: Path) -> list[Path]:
    """Writes all the files or none, and returns those written.

    A file that is there already with the same content is passed over, unless it is `workflow` itself.
    """
    new = {path: data for path, data in files.items() if path == workflow or not _holds(path, data)}
    taken = [str(path) for path in new if path.exists() or path.is_symlink()]
    if taken:
        raise UsageError(
            f"{', '.join(taken)} would be overwritten, so nothing was written; name another file or folder"
        )
    written: list[Path] = []
    try:
        for path, data in new.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as target:
                written.append(path)
                target.write(data)
    except OSError as error:
        for each in written:
            each.unlink()
        raise UsageError(f"{path} cannot be written: {error.strerror}") from None
    return written


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


def _next_steps(name: str, file: str) -> str:
    if name != "hello":
        commands = f"  sandrun graph {file}\n  sandrun test {file}"
        return f"Its first lines say how to run it. To see its shape, and to test it with no account:\n{commands}"
    agent = next(filter(shutil.which, CLIS), None)
    first = f"Run it, with no account:\n  sandrun run {file}"
    if agent:
        return f"{first}\nWith a real agent:\n  sandrun run {file} --agent {agent}"
    return f"{first}\nNo agent CLI is installed yet; to see how to get one:\n  sandrun doctor"


def guide() -> None:
    """Print one page with all that it takes to write a workflow.

    \b
    Examples:
      sandrun guide | less
      sandrun guide > SANDRUN.md    for a coding agent to read
    """
    put_text(files("sandrun").joinpath("guide.md").read_text(encoding="utf-8").rstrip("\n"))
