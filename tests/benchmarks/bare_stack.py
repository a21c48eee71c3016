"""The least that one call takes on sandrun's libraries: bare_stack.py FILE checks the file and calls `claude`."""

import asyncio
import os
from pathlib import Path

import typer
import yaml
from pydantic import BaseModel


class Node(BaseModel):
    prompt: str


class Workflow(BaseModel):
    nodes: dict[str, Node]


async def call(prompt):
    process = await asyncio.create_subprocess_exec("claude", stdin=-1, stdout=-1)
    await process.communicate(prompt.encode())
    return process.returncode


def main(file: Path):
    (node,) = Workflow.model_validate(yaml.load(file.read_text(), yaml.CSafeLoader)).nodes.values()
    os._exit(asyncio.run(call(node.prompt)))  # As sandrun does.


typer.run(main)
