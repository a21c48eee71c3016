"""What events are called on disk, and which of their fields are masked."""

from dataclasses import dataclass
from typing import Any, Literal

import pytest

from sandrun import events
from sandrun.errors import ErrorInfo
from sandrun.masking import Masker, Safe
from sandrun.records.journal import EVENT_NAMES, JournalReader, encode

RELEASED = {
    "run_created": events.RunCreated,
    "attempt_started": events.AttemptStarted,
    "node_started": events.NodeStarted,
    "node_acted": events.NodeActed,
    "node_activity": events.NodeActivity,
    "loop_sized": events.LoopSized,
    "usage_reported": events.UsageReported,
    "branch_started": events.BranchStarted,
    "node_finished": events.NodeFinished,
    "checkout_noted": events.CheckoutNoted,
    "worktree_opened": events.WorktreeOpened,
    "worktree_finished": events.WorktreeFinished,
    "work_discarded": events.WorkDiscarded,
    "notice": events.Notice,
    "attempt_finished": events.AttemptFinished,
}


def test_released_events_keep_their_names_on_disk():
    assert {EVENT_NAMES[kind]: kind for kind in RELEASED.values()} == RELEASED
    assert len(set(EVENT_NAMES.values())) == len(EVENT_NAMES)


def test_an_event_must_state_its_name_on_disk():
    with pytest.raises(TypeError, match="on_disk"):
        type("Unnamed", (events.Event,), {})


def test_a_new_field_is_masked_at_any_depth_unless_it_is_marked_safe():
    @dataclass(eq=False)
    class Inner:
        text: str
        digest: Safe[str]

    @dataclass(eq=False, kw_only=True)
    class Later(events.Event, on_disk=None):
        inner: tuple[Inner, ...]
        counts: dict[str, int]
        data: Any
        level: Literal["1234"]
        key: Safe[str] | None
        error: ErrorInfo

    masker, mask = Masker(), "***[secret:PIN]"
    masker.add("PIN", "1234")
    error = ErrorInfo("E1234", "1234", hint="1234", exit_code=1234)
    event = Later(
        inner=(Inner("1234", "1234"),), counts={"1234": 1234}, data=[1234], level="1234", key="1234", error=error
    )
    shown = events.masked(event, masker)
    assert (vars(shown.inner[0]), shown.counts) == ({"text": mask, "digest": "1234"}, {mask: 1234})
    assert (shown.data, shown.level, shown.key) == (["***[secret:PIN/number]"], "1234", "1234")
    assert shown.error == ErrorInfo("E1234", mask, hint=mask, exit_code=1234)
    back = events.unmasked(shown, masker)
    assert (back.inner[0].text, back.counts, back.data, back.error) == ("1234", event.counts, [1234], error)


def test_the_reader_passes_over_types_and_fields_that_it_does_not_know(tmp_path):
    created = events.RunCreated(run_id="r", workflow="w", file="f", directory="d", inputs_digest="i")
    later = b'{"type":"of_a_later_release"}\n{"type":"notice","message":"m","colour":"red"}\n'
    (tmp_path / "journal").write_bytes(encode(created) + later)
    assert [type(event) for event in JournalReader(tmp_path / "journal")] == [events.RunCreated, events.Notice]
