"""`sandrun attach` with the real CLIs, on a pseudo-terminal."""

import json
import time

import pytest

from tests.support.project import wait_for
from tests.support.real_clis import DUMMY_KEY

MODELS = {"claude": "claude-haiku-4-5", "codex": "gpt-5.4", "gemini": "gemini-2.5-flash", "copilot": "gpt-4o"}
ENTER, CTRL_C = b"\r", b"\x03"
LAST_WORDS = b"\x1b[0m\x1b[5n"
"""sandrun's, once the CLI has ended. A later Ctrl-C would reach the mock."""
ASKS_FOR_TRUST = {"codex": "Trust this", "copilot": "Do you trust the files"}


def press(terminal, keys, until):
    """Again and again, as a CLI drops the keys that come while it is starting or that look pasted."""

    def has_worked():
        terminal.type(keys)
        pause = time.monotonic() + 0.4
        wait_for(lambda: until(terminal.read()) or time.monotonic() > pause)
        return until(terminal.read())

    wait_for(has_worked, explain=lambda: terminal.text)


def talk_on(cli, repo, sandbox):
    onboarded = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": [DUMMY_KEY[-20:]]}}
    trusted = {"projects": {str(repo.dir): {"hasTrustDialogAccepted": True}}}
    (cli.home / ".claude.json").write_text(json.dumps(onboarded | trusted))
    model = MODELS.get(cli.name, "mock/two")
    nodes = {
        "edit": {"prompt": "question-one", "model": model},
        "gate": {"ask": "Go on?"},
        "later": {"prompt": "question-three", "session": {"continue": "edit"}},
    }
    workflow = {"sandbox": sandbox, "worktree": True, "env": {"MOCK_API_KEY": DUMMY_KEY}, "nodes": nodes}
    cli.run([{"text": "answer-one"}], workflow).exits(3)

    terminal = cli.on_terminal([{"text": "answer-two"}], "attach", "last", "edit")
    if question := ASKS_FOR_TRUST.get(cli.name):
        terminal.shows(question)
        press(terminal, ENTER, lambda text: "answer-one" in text)
    terminal.shows("question-one", "answer-one")
    press(terminal, b"question-two ", lambda text: "question-two" in text)
    press(terminal, ENTER, lambda text: "answer-two" in text)
    (request, *_) = (each for each in cli.requests if "answer-one" in each and "question-two" in each)
    assert cli.name == "gemini" or json.loads(request)["model"] == model.removeprefix("mock/")
    press(terminal, CTRL_C, lambda _: LAST_WORDS in terminal.printed)
    wait_for(lambda: terminal.read() is not None and terminal.code is not None)
    # The code is the CLI's own, and depends on where in its shutdown a further Ctrl-C finds it.
    assert terminal.code in (0, 1, 130) and terminal.printed.endswith(LAST_WORDS), terminal.text
    terminal.ends(terminal.code)

    repo.sandrun("answer", "last", "approve").exits(0)
    cli.sandrun([{"text": "answer-three"}], "resume", "last").exits(0)
    assert all(said in cli.requests[-1] for said in ("answer-one", "question-two", "question-three"))


def test_a_person_talks_on_in_the_session_and_a_later_node_sees_that(cli, repo):
    talk_on(cli, repo, sandbox=False)


@pytest.mark.parametrize("cli", ["claude", "codex"], indirect=True)
def test_the_same_in_a_sandbox_which_changes_no_settings(cli, repo, bubblewrap):
    settings = (cli.home / ".codex/config.toml").read_text()
    (cli.home / ".codex/auth.json").write_text('{"OPENAI_API_KEY": "unused"}')  # Its copy lies beside the settings.
    talk_on(cli, repo, sandbox=True)
    assert (cli.home / ".codex/config.toml").read_text() == settings
    assert not [*cli.home.rglob("*.jsonl"), *(repo.root / "tmp").glob("sandrun-*")]
