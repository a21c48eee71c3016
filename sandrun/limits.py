"""The stated limits. Past one, sandrun refuses; it never cuts data silently."""

MIB = 1024 * 1024

FILE_BYTES = 5 * MIB
NODES = 10_000
USES = 1000
"""Over all files. A used file counts once for each `uses`: here, in NODES and in the YAML limits."""
FILE_DEPTH = 10
"""Of `uses` in `uses`, and of includes in includes."""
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
"""Of an export, unpacked."""
ARCHIVE_FILES = 200_000
"""And as many folders."""
ARCHIVE_DEPTH = 100
ARCHIVE_OBJECTS = 1_000_000
"""In its git bundle."""
ARCHIVE_INDEX_BYTES = 32 * MIB
"""Of its list of files, and of its manifest."""
COMMIT_LIST_BYTES = 128 * MIB
"""Of the list of files and folders in a commit that an import checks out."""

# What a file may grow to once its aliases are expanded.
YAML_VALUES = 500_000
YAML_CHARACTERS = 32 * MIB
YAML_DEPTH = 100


def in_mib(limit: int) -> str:
    return f"{limit // MIB} MiB"
