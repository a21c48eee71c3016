"""The stated limits. Past one, sandrun refuses; it never cuts data silently."""

MIB = 1024 * 1024

FILE_BYTES = 5 * MIB
NODES = 10_000
USES = 1000
"""The `uses` of all files together. A used file counts once for each `uses`: here, in NODES and in the YAML limits."""
FILE_DEPTH = 10
"""How deep `uses` may nest in `uses`, and includes in includes."""
GROUP_DEPTH = 20
ITEMS = 10_000
LINE_BYTES = 64 * MIB
HTTP_BODY_BYTES = 64 * MIB
VALUE_BYTES = 16 * MIB
JSON_DEPTH = 100
NUMBER_DIGITS = 4000
TEMPLATE_SECONDS = 10
TEMPLATE_MEMORY_BYTES = 512 * MIB
ARCHIVE_BYTES = 4096 * MIB
"""The size of an export once it is unpacked."""
ARCHIVE_FILES = 200_000
"""An export may hold this many files, and as many folders."""
ARCHIVE_DEPTH = 100
ARCHIVE_OBJECTS = 1_000_000
"""The objects in an export's git bundle."""
ARCHIVE_INDEX_BYTES = 32 * MIB
"""The size of an export's list of files, and of its manifest."""
COMMIT_LIST_BYTES = 128 * MIB
"""The size of the list of files and folders in a commit that an import checks out."""

# What a file may grow to once its aliases are expanded.
YAML_VALUES = 500_000
YAML_CHARACTERS = 32 * MIB
YAML_DEPTH = 100


def in_mib(limit: int) -> str:
    return f"{limit // MIB} MiB"
