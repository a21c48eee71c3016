"""An archive's limits from both sides, under a cap on memory and time. The largest are only claimed."""

import hashlib
import io
import json
import shutil
import stat
import struct
import zipfile
import zlib

import pytest

from sandrun.archive.commits import past_a_limit
from sandrun.errors import RecordAccessError
from tests.archive.test_bad_archives import altered, exported  # noqa: F401
from tests.support.caps import under_a_cap
from tests.support.moving import elsewhere, export, snapshot

MIB, GIB = 2**20, 2**30
TREE, BLOB, DELTA = 2, 3, 7


@pytest.fixture
def good(exported):  # noqa: F811
    return exported[0]


@pytest.fixture
def clone(exported, tmp_path):  # noqa: F811
    return elsewhere(exported[1], name=tmp_path.name)


def refusal(clone, archive):
    before = snapshot(clone)
    said = under_a_cap(clone, "import", archive).exits(2).err
    assert snapshot(clone) == before
    return said


def with_files(good, folder, names):
    (file := folder / "more.zip").write_bytes(good.read_bytes())
    with zipfile.ZipFile(file, "a") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), b"")
    return file


def members(archive):
    with zipfile.ZipFile(archive) as opened:
        return opened.infolist()


@pytest.mark.slow
def test_the_number_of_files(good, clone, tmp_path):
    # Unpacking them would take long. A stray file shows that the import got past the count.
    names = ["stray", *(f"artifacts/{number}" for number in range(200_000 - len(members(good)) - 1))]
    assert "'stray' is no part of a run" in refusal(clone, full := with_files(good, tmp_path, names))
    assert "more than 200,000 files" in refusal(clone, with_files(full, tmp_path, ["artifacts/last"]))


@pytest.mark.slow
def test_the_number_of_folders_that_names_imply(good, clone, tmp_path):
    def chains(count):
        return ["stray", *(f"artifacts/{number}{'/a' * 99}" for number in range(count))]

    assert "'stray' is no part of a run" in refusal(clone, with_files(good, tmp_path, chains(2020)))
    assert "more than 200,000 folders" in refusal(clone, with_files(good, tmp_path, chains(2021)))


@pytest.mark.slow
def test_the_depth_of_folders(good, clone, tmp_path):
    assert "more than 100 folders deep" in refusal(clone, with_files(good, tmp_path, ["artifacts" + "/a" * 101]))
    under_a_cap(clone, "import", with_files(good, tmp_path, ["artifacts" + "/a" * 100])).exits(0)
    export(clone)
    (deepest,) = (path for path in clone.home.rglob("a") if path.is_file())
    deepest.unlink()
    (deepest / "a").mkdir(parents=True)
    assert "more than 100 folders deep" in clone.sandrun("export", "last", "-o", tmp_path / "deep.zip").exits(2).err


@pytest.mark.slow
def test_the_size_of_the_list_of_files(good, clone, tmp_path):
    def listed(size):
        left = size - sum(46 + len(each.filename) + len(each.comment) for each in members(good))
        whole, rest = divmod(left - 1000, 2046)
        names = (f"artifacts/{number}".ljust(2000, "x") for number in range(whole))
        return with_files(good, tmp_path, ["stray".ljust(rest + 1000 - 46, "x"), *names])

    assert "is no part of a run" in refusal(clone, listed(32 * MIB))
    assert "list of files is larger than 32 MiB" in refusal(clone, listed(32 * MIB + 1))


def with_parts(good, folder, parts):
    return altered(good, folder / "other.zip", change=parts.get)


@pytest.mark.slow
def test_the_size_of_the_manifest(good, clone, tmp_path):
    with zipfile.ZipFile(good) as archive:
        manifest = archive.read("manifest.json")
    large = with_parts(good, tmp_path, {"manifest.json": manifest.ljust(32 * MIB + 1)})
    assert "manifest is larger than 32 MiB" in refusal(clone, large)
    under_a_cap(clone, "import", with_parts(good, tmp_path, {"manifest.json": manifest.ljust(32 * MIB)})).exits(0)


def claiming(good, folder, size, name="stray"):
    file = altered(good, folder / "large.zip", [(name, stat.S_IFREG, b"")])
    data = bytearray(file.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, size - sum(each.file_size for each in members(good)))
    file.write_bytes(data)
    return file


@pytest.mark.slow
def test_the_size_that_it_claims(good, clone, tmp_path):
    assert "'stray' is no part of a run" in refusal(clone, claiming(good, tmp_path, 4 * GIB))
    assert "unpacks to more than 4096 MiB" in refusal(clone, claiming(good, tmp_path, 4 * GIB + 1))


def with_short_paths(good, folder, part, count):
    """Its store lay at /s, which that part names so many times."""
    with zipfile.ZipFile(good) as archive:
        home, paths = json.loads(archive.read("manifest.json"))["home"].encode(), b"/s " * count
    more = {"events.jsonl": b'{"type":"notice","time":1,"message":"%s"}\n' % paths, "stdout.log": paths}

    def change(name, data):
        return data.replace(home, b"/s") + more.get(part, b"") * name.endswith(part)

    return altered(good, folder / "short.zip", [] if part in more else [(part, stat.S_IFREG, paths)], change)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["stdout.log", "events.jsonl", "sessions/codex/a.jsonl"])
def test_the_size_that_longer_paths_bring_it_to(good, clone, tmp_path, part):
    if shutil.disk_usage(tmp_path).free < 4 * GIB:
        pytest.skip("an import needs room for what an archive claims")
    short = with_short_paths(good, tmp_path, part, 50_000)
    said = refusal(clone, claiming(short, tmp_path, 4 * GIB - MIB, "artifacts/large"))
    assert "unpacks to more than 4096 MiB" in said
    under_a_cap(clone, "import", claiming(short, tmp_path, 4 * GIB - 100 * MIB, "artifacts/large")).exits(0)


@pytest.mark.slow
def test_the_length_that_longer_paths_bring_a_line_to(good, clone, tmp_path):
    short = with_short_paths(good, tmp_path, "events.jsonl", 15 * MIB)
    assert "a line of its record is longer" in refusal(clone, short)


@pytest.mark.slow
def test_what_a_node_was_given_must_have_its_shape(good, clone, tmp_path):
    name = next(each.filename for each in members(good) if each.filename.endswith("given.json"))
    deep = ('{"env": {"X": ' + "[" * depth + "]" * depth + "}}" for depth in (600, 5000))
    for given in ("5", '{"argv": [1]}', '{"env": []}', '{"prompt": 5}', *deep):
        said = clone.sandrun("import", with_parts(good, tmp_path, {name: given})).exits(2).err
        assert "a given.json of its record is damaged" in said
    clone.sandrun("import", with_parts(good, tmp_path, {name: '{"argv": ["torn'})).exits(0)


def number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def packed(kind, data, base=b"", claimed=None):
    size = len(data) if claimed is None else claimed
    return bytes([128 | kind << 4 | size & 15]) + number(size >> 4) + base + zlib.compress(data)


def name_of(kind, data):
    return hashlib.sha1(b"%s %d\0%s" % (kind, len(data), data)).digest()


def bundle(objects, count=None):
    pack = struct.pack(">4sII", b"PACK", 2, count or len(objects)) + b"".join(objects)
    return b"# v2 git bundle\n\n" + pack + hashlib.sha1(pack).digest()


def deltas(size):
    """A sound bundle of two KB that expands to `size`: a blob, and a delta that copies it again and again."""
    base, (copies, rest) = bytes(MIB), divmod(size - MIB, MIB)
    delta = number(MIB) + number(size - MIB) + b"\xc0\x10" * copies + b"\1x" * rest
    return bundle([packed(BLOB, base), packed(DELTA, delta, name_of(b"blob", base))])


@pytest.mark.slow
def test_what_its_commits_expand_to(good, clone, tmp_path):
    assert past_a_limit(io.BytesIO(deltas(4 * GIB)), "sha1") is None
    bomb = with_parts(good, tmp_path, {"commits.bundle": deltas(4 * GIB + 1)})
    assert "its commits unpack to more than 4096 MiB" in refusal(clone, bomb)


def test_a_bundle_that_claims_too_much_is_not_read():
    assert "4096 MiB" in past_a_limit(io.BytesIO(bundle([packed(BLOB, b"", claimed=4 * GIB + 1)])), "sha1")
    assert "1,000,000 git objects" in past_a_limit(io.BytesIO(bundle([], count=1_000_001)), "sha1")


@pytest.mark.parametrize(
    "data",
    [bundle([packed(BLOB, bytes(MIB), claimed=10)]), bundle([], count=1_000_000), bundle([b"\xff" * 99]), b"# v2 git"],
    ids=["lies about a size", "lies about the count", "has a number without end", "has no pack"],
)
def test_a_bundle_is_damaged_if_it(data):
    with pytest.raises(RecordAccessError, match="its commits are damaged"):
        past_a_limit(io.BytesIO(data), "sha1")


@pytest.mark.slow
@pytest.mark.parametrize("part", ["trees", "snapshots"])
def test_a_few_trees_that_name_each_other_as_a_billion_files(good, clone, tmp_path, part):
    objects, inner = [packed(BLOB, b"")], (b"100644", name_of(b"blob", b""))
    for _ in range(9):
        tree = b"".join(b"%s %s\0%s" % (inner[0], b"%d" % digit * 100, inner[1]) for digit in range(10))
        objects, inner = [*objects, packed(TREE, tree)], (b"40000", name_of(b"tree", tree))
    commit = b"tree %s\nauthor A <a> 0 +0000\ncommitter A <a> 0 +0000\n\n" % inner[1].hex().encode()
    with zipfile.ZipFile(good) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    name = name_of(b"commit", commit).hex()
    manifest |= {"branches": {}, "trees": [], "snapshots": []}
    manifest[part] = [{"worktree": None, "branch": None, "commit": name, "id": name, "files": {}}]
    parts = {"manifest.json": json.dumps(manifest), "commits.bundle": bundle([*objects, packed(1, commit)])}
    assert "one of its commits is larger than 128 MiB" in refusal(clone, with_parts(good, tmp_path, parts))
