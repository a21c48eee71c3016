"""Makes a worktree's branch hold the nodes' work: commits what they left, lists the commits, and signs them.

It refuses a branch that would deliver something wrong: an unresolved conflict, a file of `worktree.copy`, a commit
that lacks files which the checks saw, or a push that lacks some of the work.
"""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from sandrun.errors import GitError, MergeError
from sandrun.event_values import Worktree
from sandrun.git.calls import REJECTED_BY_A_HOOK, SUBMODULE_MODE, Git, double_quoted, nul_separated
from sandrun.git.copies import is_copy
from sandrun.git.layout import layout_of
from sandrun.git.status import CONFLICT_MARKER, is_cache, is_conflict, uncommitted
from sandrun.git.steps import worktree_step
from sandrun.git.submodules import declared_submodules
from sandrun.text import some, to_bytes

_REFLOG_AFTER_CONFLICT = ("commit (merge)", "commit (cherry-pick)", "rebase (continue)", "pull --rebase (continue)")
_IDENTITY_LINE = re.compile(rb"^(author|committer) (.*?) ?<(.*)> (\d+ [+-]\d+)$", re.MULTILINE)


class MessageRejected(GitError):
    """A hook rejects the commit's message, which no change to the files can mend. To workflows it is a GitError."""

    recorded_as = GitError

    def __init__(self, message: str, cause: GitError) -> None:
        subject = message.partition("\n")[0]
        super().__init__(
            f"the repository's hooks reject the commit message `{subject}`",
            detail=cause.info.detail,
            exit_code=cause.info.exit_code,
            hint="set `worktree.message` to one that the hooks accept, then resume; the work is kept",
            retryable=False,
        )


async def return_to_branch(git: Git, worktree: Worktree) -> None:
    """Puts the worktree back on its branch.

    An agent likes to make a branch of its own. If that only adds commits, the worktree's branch takes them.
    """
    folder = worktree.folder
    branch = worktree.branch
    current = await git.branch_of(folder)
    if current == branch:
        return
    tip = await git.tip_of(folder, branch)
    head = await git.commit_named(folder, "HEAD")
    is_rebasing = layout_of(folder).is_rebasing()
    if is_rebasing or not head or (tip and not await git.contains(folder, head, tip)):
        where = "in the middle of a rebase or `git am`" if is_rebasing else f"on {current or 'a detached HEAD'}"
        raise GitError(f"the worktree was left {where}; bring its work to the branch {branch} there, then resume")
    with worktree_step(git, worktree):
        await git.run(folder, "update-ref", f"refs/heads/{branch}", head, access="commit")
        await git.run(folder, "symbolic-ref", "HEAD", f"refs/heads/{branch}", access="commit")


def is_work(worktree: Worktree, state: str, path: str, by_products: Collection[str]) -> bool:
    """Returns whether a change from `uncommitted` belongs on the branch."""
    if is_copy(worktree, path):
        return False
    is_new = state[0] in "?A" or state == " A"  # The last is a file that was added with `--intent-to-add`.
    return not (is_new and (is_cache(path) or path in by_products))


async def refuse_work_that_git_leaves_out(
    git: Git, worktree: Worktree, by_products: Collection[str], allows_repositories: bool
) -> None:
    """Raises MergeError if the commit would lack edits that git is told to overlook, or a nested repository's files.

    A check sees the files on disk, so its pass says nothing of a commit that lacks some of them.
    """
    listing = await git.run(worktree.folder, "ls-files", "-z", "-v", "--stage", access="read")
    gitlinks = []
    hidden = {}
    for entry in listing.fields:
        columns, _, path = entry.partition("\t")
        tag, mode, object_id, _ = columns.split()
        if mode == SUBMODULE_MODE:
            gitlinks.append(path)
        elif tag == "S" or tag.islower():  # These are the tags for skip-worktree and assume-unchanged.
            hidden[path] = object_id

    edited = await _edited_among(git, worktree, hidden)
    if edited:
        undo = "`git update-index --no-skip-worktree FILE` or `--no-assume-unchanged`"
        raise _for_the_agent(
            f"git is told to overlook {some(edited)}, so the commit would lack those changes; undo that with {undo}",
            "do so in the worktree, or put the files back as they were, then resume",
        )
    if allows_repositories:
        return
    nested = await _nested_repositories(git, worktree, gitlinks, by_products)
    if nested:
        fix = "delete its `.git`, and `git rm --cached` it if it was added; or make it a submodule"
        raise _for_the_agent(
            f"{some(nested)} is a repository of its own, so the commit would lack its files; {fix}",
            "do so in the worktree, or put it in .gitignore if it is no part of the work, then resume",
        )


async def _edited_among(git: Git, worktree: Worktree, object_ids: dict[str, str]) -> list[str]:
    """Returns the files that differ from these objects. `git status` does not look at them."""
    folder = worktree.folder
    missing = [path for path in object_ids if not os.path.lexists(f"{folder}/{path}")]
    edited = []
    if missing:
        is_sparse = await git.config(folder, "--bool", "core.sparseCheckout")
        if is_sparse.text != "true":
            at_base = await git.files_in(worktree.repository, worktree.base)
            edited = [path for path in missing if path in at_base]
    files = [path for path in object_ids if Path(folder, path).is_file() and not Path(folder, path).is_symlink()]
    if files:
        names = "".join(double_quoted(Path(path)).replace("\n", "\\n") + "\n" for path in files)
        hashes = await git.run(folder, "hash-object", "--stdin-paths", access="read", stdin=os.fsencode(names))
        edited += [path for path, now in zip(files, hashes.text.split(), strict=True) if now != object_ids[path]]
    return edited


async def _nested_repositories(
    git: Git, worktree: Worktree, gitlinks: list[str], by_products: Collection[str]
) -> list[str]:
    """Returns the folders for which git would commit only the id of a commit that no clone can get."""
    folder = Path(worktree.folder)
    nested = [path for path in gitlinks if any((folder / path).glob("*"))]
    untracked = await git.run(folder, "ls-files", "-z", "--others", "--exclude-standard", access="read")
    for entry in untracked.fields:
        if entry.endswith("/"):  # git lists no other folder as a whole.
            nested.append(entry.removesuffix("/"))
    work = [path for path in nested if is_work(worktree, "??", path, by_products)]
    if not work:
        return []
    submodules = await declared_submodules(git, folder)
    return [path for path in work if path not in submodules]


async def commit_rest(git: Git, worktree: Worktree, message: str, by_products: Collection[str]) -> None:
    """Commits what the nodes left uncommitted, but for copies, caches and `by_products`."""
    folder = worktree.folder
    with worktree_step(git, worktree):
        changes = await uncommitted(git, folder)
        _refuse_unresolved_conflicts(folder, changes)
        is_merging = layout_of(folder).is_merging()
        has_changes = await _stage(git, worktree, changes, by_products)
        marked = await _staged_files_with_markers(git, worktree)
        if marked:
            raise _for_the_agent(
                f"the worktree has conflict markers in {some(marked)}", "resolve them there, then resume"
            )
        if has_changes or is_merging:
            await _commit(git, folder, message)
    await _refuse_committed_copies(git, worktree)


def _refuse_unresolved_conflicts(folder: str, changes: list[tuple[str, str]]) -> None:
    """Raises MergeError if a file in conflict is still as git left it, since nobody has chosen that content.

    An agent that may only edit cannot `git add`, so a conflict counts as resolved once its file is edited.
    """
    conflicts = [path for state, path in changes if is_conflict(state)]
    unresolved = [path for path in conflicts if not _is_edited_since_merge(folder, path)]
    if unresolved:
        raise _for_the_agent(
            f"the worktree has unresolved conflicts in {some(unresolved)}",
            "resolve them, `git add` the files, then resume",
        )


def _is_edited_since_merge(folder: str, path: str) -> bool:
    merge_head = layout_of(folder).own / "MERGE_HEAD"
    if not merge_head.exists():
        return False
    file = Path(folder, path)
    return not os.path.lexists(file) or file.lstat().st_mtime_ns > merge_head.stat().st_mtime_ns


def _for_the_agent(message: str, hint: str) -> MergeError:
    """Returns a MergeError that another round of a loop could mend."""
    error = MergeError(message, hint=hint, retryable=False)
    error.is_for_the_agent = True
    return error


async def _stage(git: Git, worktree: Worktree, changes: list[tuple[str, str]], by_products: Collection[str]) -> bool:
    """Makes the index hold the work and nothing else. Returns whether there is anything to commit."""
    folder = worktree.folder
    has_work = False
    to_remove = []
    to_add = []
    resolved = []
    for state, path in changes:
        in_index = state[0]
        on_disk = state[1]
        if not is_work(worktree, state, path, by_products):
            if in_index == "A":  # A node has staged it.
                to_remove.append(path)
            continue
        has_work = True
        if is_conflict(state):
            resolved.append(path)
        elif on_disk == "D":
            to_remove.append(path)
        elif on_disk != " ":
            to_add.append(path)

    # Removals come first, as a file may have become a folder.
    await _update_index(git, folder, to_remove, "--force-remove")
    await _update_index(git, folder, to_add, "--add")
    await _update_index(git, folder, resolved, "--add", "--remove")
    if not has_work:
        return False
    options = ("--quiet", "--cached", "--ignore-submodules=none")
    comparison = await git.run(folder, "diff-index", *options, "HEAD", "--", access="read", may_exit=(0, 1))
    return comparison.code == 1


async def _update_index(git: Git, folder: str, paths: list[str], *options: str) -> None:
    if paths:
        await git.run(folder, "update-index", *options, "-z", "--stdin", access="commit", stdin=nul_separated(paths))


async def _staged_files_with_markers(git: Git, worktree: Worktree) -> list[str]:
    """Returns the staged files in which the work has left conflict markers.

    A manual or a test may show such markers, so they count only once git has had a conflict.
    """

    async def read(*arguments: str) -> list[str]:
        answer = await git.run(worktree.folder, *arguments, access="read", may_exit=(0, 1))
        return answer.fields

    async def markers_changed_since(commit: str) -> set[str]:
        return set(await read("diff-index", "--cached", "-z", "--name-only", f"-G{CONFLICT_MARKER}", commit, "--"))

    changed = await markers_changed_since(worktree.base)
    if not changed:
        return []
    target_tip = await _tip_of_target(git, worktree)
    if target_tip:
        changed &= await markers_changed_since(target_tip)
    marked = changed.intersection(await read("grep", "--cached", "-z", "-l", "-I", "-E", CONFLICT_MARKER))
    # The index remembers which files were in conflict, but only until the next checkout or step of a rebase.
    were_in_conflict = {entry.partition("\t")[2] for entry in await read("ls-files", "-z", "--resolve-undo")}
    if marked - were_in_conflict and await _has_merged_or_rebased(git, worktree):
        return sorted(marked)
    return sorted(marked & were_in_conflict)


async def _tip_of_target(git: Git, worktree: Worktree) -> str | None:
    if not worktree.target:
        return None
    return await git.tip_of(worktree.repository, worktree.target)


async def _has_merged_or_rebased(git: Git, worktree: Worktree) -> bool:
    if layout_of(worktree.folder).is_merging():
        return True
    reflog = await git.run(worktree.folder, "log", "--walk-reflogs", "--format=%gs", "HEAD", "--", access="read")
    return any(line.startswith(_REFLOG_AFTER_CONFLICT) for line in reflog.text.splitlines())


async def _commit(git: Git, folder: str, message: str) -> None:
    # git writes this file once the pre-commit hook has passed the files, for the hooks that judge the message.
    message_file = layout_of(folder).own / "COMMIT_EDITMSG"
    message_file.unlink(missing_ok=True)
    try:
        await git.run(folder, "commit", "--quiet", "--file=-", access="commit", stdin=to_bytes(message))
    except GitError as error:
        if error.info.exit_code != REJECTED_BY_A_HOOK:
            raise
        if os.path.lexists(message_file):
            raise MessageRejected(message, error) from None
        error.is_for_the_agent = True
        error.fill_in(hint="the repository's hooks reject it; correct the files in the worktree, then resume")
        raise


async def _refuse_committed_copies(git: Git, worktree: Worktree) -> None:
    if not worktree.copies:
        return
    options = ("-z", "--format=", "--name-only", "--no-renames", "--diff-filter=A")
    own = ["HEAD", "--not", worktree.base]
    if worktree.target:
        own.append(f"refs/heads/{worktree.target}")
    added = await git.run(worktree.folder, "log", "--ignore-missing", *options, *own, "--", access="read")
    copies = [path for path in added.fields if is_copy(worktree, path)]
    if copies:
        fix = f"take it out of the commits on {worktree.branch}, then resume; to prevent this, put it in .gitignore"
        raise GitError(f"a node committed {some(copies)}, which `worktree.copy` brought in; {fix}", retryable=False)


async def own_commits(git: Git, worktree: Worktree, head: str, known: Sequence[str]) -> tuple[str, ...]:
    """Returns the commits that were made in the worktree, the oldest first.

    The `known` ones stay its own even once they have landed, or the worktree has been made anew.
    """
    if head == worktree.base:
        return tuple(known)
    repository = worktree.repository
    excluded = [worktree.base]
    if worktree.target:
        # After a merge or a rebase, the target's commits lie between the base and the tip.
        excluded.append(f"refs/heads/{worktree.target}")
    options = ("--reverse", "--topo-order", "--no-merges", "--ignore-missing")
    listing = await git.run(repository, "rev-list", *options, head, "--not", *excluded)
    new = listing.text.split()
    earlier = []
    for commit in known:
        if commit in new:
            continue
        # A commit that a rebase or an amend has replaced is on the branch no longer.
        if await git.commit_named(repository, commit) and await git.contains(repository, head, commit):
            earlier.append(commit)
    return (*earlier, *new)


async def refuse_early_push(git: Git, worktree: Worktree, head: str, ran_a_push: bool) -> None:
    """Raises GitError if a node inside the worktree pushed the branch, and more work was committed afterwards.

    A push that had nothing to send leaves no trace in git, so `ran_a_push` tells of one from the workflow.
    """
    repository = worktree.repository
    branch = worktree.branch
    remote_tips = await git.remote_tips(repository, branch)
    behind = [ref for ref, commit in remote_tips.items() if not await git.contains(repository, commit, head)]
    reached_no_remote = ran_a_push and len(behind) == len(remote_tips)
    for ref in behind:
        if reached_no_remote or await _was_pushed_since_it_was_made(git, worktree, ref):
            remote = ref.removeprefix("refs/remotes/").removesuffix(f"/{branch}")
            command = shlex.join(["git", "-C", repository, "push", remote, branch])
            raise GitError(
                f"{branch} was pushed before all its work was committed, so {remote} lacks some of it",
                hint=f"the push belongs in a node after the `worktree`; to go on, push and resume:\n{command}",
                retryable=False,
            )


async def _was_pushed_since_it_was_made(git: Git, worktree: Worktree, ref: str) -> bool:
    """Returns whether git's reflog tells of a push to `ref` since the worktree was made."""
    options = ("--walk-reflogs", "--max-count=1", "--no-show-signature", "--date=unix", "--format=%gd %gs")
    latest = await git.run(worktree.repository, "log", *options, ref, "--")
    push = re.search(r"@\{(\d+)\} update by push", latest.text)
    if push is None:
        return False
    made_at = Path(worktree.folder, ".git").stat().st_mtime
    reflog = layout_of(worktree.repository).common / "logs" / ref
    if int(push[1]) < int(made_at):
        return False
    # A reflog counts in whole seconds, so its file's time is better where it has a file.
    return not reflog.exists() or reflog.stat().st_mtime > made_at


async def signs_commits(git: Git, repository: str) -> bool:
    answer = await git.config(repository, "--bool", "commit.gpgSign")
    return answer.text == "true"


async def sign_new_commits(git: Git, worktree: Worktree, head: str) -> str:
    """Signs commits outside the sandbox in which they were made, so that no node or hook in there needs the key.

    Returns the branch's new tip. Commits that its target or a remote has are not the worktree's to change.
    """
    repository = worktree.repository
    if head == worktree.base or not await signs_commits(git, repository):
        return head
    excluded = [worktree.base, "--remotes"]
    target_tip = await _tip_of_target(git, worktree)
    if target_tip:
        excluded.append(target_tip)
    listing = await git.run(repository, "rev-list", "--reverse", "--topo-order", "--parents", head, "--not", *excluded)

    replacements: dict[str, str] = {}
    for line in listing.text.splitlines():
        commit, *parents = line.split()
        stored = await git.run(repository, "cat-file", "commit", commit)
        header, _, message = stored.data.partition(b"\n\n")
        is_signed = b"\ngpgsig" in header
        if not is_signed or any(parent in replacements for parent in parents):
            new_parents = [replacements.get(parent, parent) for parent in parents]
            replacements[commit] = await _signed_copy(git, repository, header, message, new_parents)
    if head not in replacements:
        return head
    await git.run(repository, "update-ref", f"refs/heads/{worktree.branch}", replacements[head], head)
    return replacements[head]


async def _signed_copy(git: Git, repository: str, header: bytes, message: bytes, parents: list[str]) -> str:
    """Makes a signed commit with the files, people, dates and message of another one. Returns its id."""
    people = {}
    for role, name, email, date in _IDENTITY_LINE.findall(header):
        for part, value in (("NAME", name), ("EMAIL", email), ("DATE", b"@" + date)):
            people[f"GIT_{role.decode().upper()}_{part}"] = value.decode(errors="surrogateescape")
    options = ["-S"]
    for parent in parents:
        options += ["-p", parent]
    files_id = header.split()[1].decode()  # A header starts with `tree ID`.
    try:
        # This runs no hook and no filter.
        commit = await git.with_variables(people).run(repository, "commit-tree", *options, files_id, stdin=message)
    except GitError as error:
        error.fill_in(hint="`commit.gpgSign` is set; make the key usable without a prompt, then resume")
        raise
    return commit.text
