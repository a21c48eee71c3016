"""The handled failures that a resume tries again. All others are reused, like a success."""

from sandrun.engine.context import AttemptContext
from sandrun.engine.resuming.history import Record
from sandrun.workflow.graph import GraphNode


def second_tries(attempt: AttemptContext) -> dict[str, str]:
    """By key, the reason. Where a node's check failed, that alone is tried again."""
    history = attempt.history
    reasons = _read_by_the_culprit(attempt)
    if attempt.options.retries_failed:
        reasons |= dict.fromkeys(_asked_for(attempt), "it had failed")
    tries = {}
    for record, reason in reasons.items():
        failed_check = next((each for each in record.children if each.event.section == "check"), None)
        key = failed_check.event.key if failed_check and record.event.key in history.provisional else record.event.key
        tries[key] = reason
    return tries


def _handled_failures(attempt: AttemptContext) -> list[Record]:
    records = attempt.history.records.values()
    return [
        each
        for each in records
        if each.event.handled not in (None, "repeat") and each.event.node in attempt.loaded.graph.nodes
    ]


def _asked_for(attempt: AttemptContext) -> list[Record]:
    """By `--failed`. A failure that only told a loop to go on, such as a test in an early round, is dealt with."""
    history, definitions = attempt.history, attempt.definitions
    return [
        record
        for record in _handled_failures(attempt)
        if record.event.kind != "for_each"
        if record.event.node not in definitions.loop_judges
        if not (record.event.node in definitions.loop_witnesses and history.is_overtaken(record.event.key))
    ]


def _read_by_the_culprit(attempt: AttemptContext) -> dict[Record, str]:
    """Those that the node which failed the run reads: without them, no attempt could go better."""
    history, nodes, error = attempt.history, attempt.loaded.graph.nodes, attempt.history.last_error
    if error is None:
        return {}
    culprit = history.records.get(history.keys_by_path.get(error.node or "", ""))
    if culprit is None and error.type != "TemplateError":
        return {}
    if culprit and culprit.event.node not in nodes:
        return {}
    read = _read_by(attempt, nodes[culprit.event.node] if culprit else attempt.loaded.graph.root)
    reason = f"{culprit.event.path if culprit else 'the output'} reads its failure"
    again = {}
    for record in _handled_failures(attempt):
        event = record.event
        if event.node in read and all(each.spec.idempotent for each in nodes[event.node].walk()):
            around = (history.records.get(outer) for outer in history.around(event.key))
            in_finished_round = any(outer and outer.event.role == "round" and outer.is_settled for outer in around)
            if not (in_finished_round or (culprit and culprit.id.parting(record.id))):
                again[record] = reason
    return again


def _read_by(attempt: AttemptContext, reader: GraphNode) -> set[str]:
    """The nodes that it reads, directly or through `value` nodes."""
    read: set[str] = set()
    readers = [reader]
    while readers:
        reader = readers.pop()
        if reader.used:
            readers.append(reader.body)  # The file's `output` is the node's.
        for node_id in attempt.definitions.nodes_read(reader) - read:
            read.add(node_id)
            if (node := attempt.loaded.graph.nodes[node_id]).spec.output_form == "data":
                readers.append(node)
    return read
