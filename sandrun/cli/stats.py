from sandrun.cli.flags import FileArgument, JsonFlag
from sandrun.cli.records import read_runs, warn
from sandrun.errors import UsageError
from sandrun.records.catalogue import file_mark
from sandrun.records.stats import node_stats
from sandrun.records.store import Store
from sandrun.report.result import put_json
from sandrun.report.tables import put_stats, stats_json
from sandrun.report.terminal import say
from sandrun.text import canonical_path


def stats(file: FileArgument, json: JsonFlag = False) -> None:
    """Print each node's failure rate, times and cost over past runs.

    \b
    Example:
      sandrun stats fix.yaml
    """
    path = str(canonical_path(file))
    nodes = node_stats(read_runs(Store().newest_first(file_mark(path), warn)))
    if not nodes and not file.exists():
        raise UsageError(f"there is no file {file}, and no run of it is recorded")
    if json:
        put_json({"file": path, "nodes": stats_json(nodes)})
    elif nodes:
        put_stats(nodes)
    else:
        say(f"No runs of {file} are recorded yet.")
