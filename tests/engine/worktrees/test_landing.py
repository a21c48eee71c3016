"""Worktrees take turns to land, and the target gets only what has passed its checks."""

import pytest

from tests.support.agents import calls
from tests.support.cut_steps import kill_everything
from tests.support.project import wait_for
from tests.support.repository import (
    agent_node,
    branches,
    commit_files,
    files_on,
    in_worktree,
    meanwhile,
    needs,
    only_node,
    shell_agent,
    status,
    text_on,
    worktree_folders,
)

pytestmark = pytest.mark.slow

MERGE = {"merge": True}
LOOP = {"worktree": MERGE, "repeat": {"max": 3}}
ONE_OF_EACH_NUMBER = 'mark check; test -z "$(ls | grep ^[0-9] | cut -c1 | uniq -d)"'
TAKE_NEXT_NUMBER = "rm -f ?_$TASK; touch $(($(ls | grep -c ^[0-9]) + 1))_$TASK"
BOTH_BEGIN = "touch $SIDE/$TASK; await a; await b"
ITEMS = {"for_each": ["a", "b"], "prompt": "{{ item }}"}


def numbers_on_main(repo):
    return [name[0] for name in files_on(repo, "main") if name[0].isdigit()]


class TestTheQueue:
    @pytest.mark.parametrize("work", ["touch new", "head -c 17000000 /dev/zero > huge"])
    def test_a_target_that_has_not_moved_costs_no_further_check(self, repo, work):
        shell_agent(repo, work)
        repo.run(only_node(worktree=MERGE, check="mark check")).exits(0)
        assert (repo.marks, repo.git("rev-list", "--count", "--merges", "main")) == (["check"], "0\n")

    def test_nor_does_one_that_has_moved_to_the_same_files(self, repo):
        shell_agent(repo, f"git -C {repo.dir} commit -q --allow-empty -m empty; touch new")
        repo.run(only_node(worktree=MERGE, check="mark check")).exits(0)
        assert (repo.marks, files_on(repo, "main")) == (["check"], ["new", "tracked.txt"])

    def test_a_commit_during_the_check_of_a_merge_is_checked_too(self, repo):
        shell_agent(repo, f"{meanwhile(repo, 'mktemp -p . mine-XXX')}; touch new")
        check = "mark $(ls | wc -l); if [ $(ls | wc -l) = 3 ]; then user; fi"
        repo.run(only_node(worktree=MERGE, check=check)).exits(0)
        assert (repo.marks, len(files_on(repo, "main")), status(repo)) == (["2", "3", "4"], 4, "")

    def test_what_a_check_rewrites_in_a_merge_lands_and_what_it_leaves_does_not(self, repo):
        shell_agent(repo, f"{meanwhile(repo, 'echo ugly > mine')}; touch new")
        check = "date +%N > report; ! test -e mine || echo pretty > mine"
        ran = repo.run(only_node(worktree=MERGE, check=check)).exits(0)
        assert (files_on(repo, "main"), text_on(repo, "main", "mine")) == (["mine", "new", "tracked.txt"], "pretty\n")
        assert worktree_folders(repo) == [], ran.err

    @pytest.mark.parametrize("conflict", ["", "; echo mine > new"])
    def test_the_target_may_commit_a_file_that_the_check_makes(self, repo, conflict):
        shell_agent(repo, f"{meanwhile(repo, f'echo mine > app.lock{conflict}')}; echo its > new")
        repo.run(only_node(check="test -e app.lock || echo made > app.lock", **LOOP)).exits(0)
        assert (text_on(repo, "main", "app.lock"), worktree_folders(repo)) == ("mine\n", [])

    def test_two_runs_take_turns(self, repo):
        shell_agent(repo, f"test $CALL = 1 && {{ {BOTH_BEGIN}; }}; {TAKE_NEXT_NUMBER}")
        for name in "ab":
            repo.write(f"{repo.side}/{name}.yaml", only_node(prompt=name, check=ONE_OF_EACH_NUMBER, **LOOP))
        for running in [repo.start("sandrun", "run", repo.side / f"{name}.yaml") for name in "ab"]:
            repo.finish(running).exits(0)
        assert (numbers_on_main(repo), len(calls(repo))) == (["1", "2"], 3)

    def test_an_agent_that_is_resolving_holds_nobody_up(self, repo):
        script = f"""
            case $TASK$CALL in
              a1) {meanwhile(repo, "echo mine > tracked.txt")}; echo a > tracked.txt;;
              a2) touch $SIDE/resolving; until git cat-file -e main:b; do sleep 0.05; done; echo both > tracked.txt;;
              b1) await resolving; touch b;;
            esac"""
        shell_agent(repo, script)
        repo.run(only_node(**ITEMS, **LOOP, check="true")).exits(0)
        assert (files_on(repo, "main"), text_on(repo, "main", "tracked.txt")) == (["b", "tracked.txt"], "both\n")

    def test_the_wait_for_a_turn_is_on_nobodys_clock(self, repo):
        shell_agent(repo, f"test $TASK = a && {meanwhile(repo, 'touch mine')}; touch $TASK")
        holding = "if test -e mine; then mark holding; await go; fi"
        first = repo.start_run(only_node(prompt="a", worktree=MERGE, check=holding))
        wait_for(lambda: repo.marks)
        quick = {"worktree": {"merge": True, "timeout": "5s"}, "run": "touch b; mark waiting"}
        second = repo.start_run({"nodes": {"group": {"timeout": "5s", "nodes": {"work": quick}}}})
        wait_for(lambda: "waiting" in repo.marks)
        repo.command("sleep", "5.5")
        assert "b" not in files_on(repo, "main")
        repo.flip("go")
        assert (repo.finish(first).code, repo.finish(second).exits(0).code) == (0, 0)

    @pytest.mark.parametrize(("written_in", "code"), [(2, 0), (3, 1)])
    def test_a_check_whose_program_stays_missing_ends_the_loop_early(self, repo, written_in, code):
        shell_agent(repo, f"echo $CALL > new; test $CALL = {written_in} && ln -s /bin/true check")
        repo.run(only_node(check="./check", **LOOP)).exits(code)
        assert len(calls(repo)) == 2

    def test_nothing_lands_from_a_loop_whose_agents_changed_nothing(self, repo):
        shell_agent(repo, "echo There is nothing to fix.")
        steps = {"generate": {"run": "touch generated"}, "fix": agent_node()}
        ran = repo.run({"nodes": {"work": {"nodes": steps, "check": "true", **LOOP}}}).exits(1)
        assert (ran.error["type"], files_on(repo, "main")) == ("ExpectationError", ["tracked.txt"])


class TestARedMerge:
    def test_it_is_another_round_that_hears_what_landed(self, repo):
        shell_agent(repo, f"{meanwhile(repo, 'touch 1_mine')}; {TAKE_NEXT_NUMBER}")
        repo.run(only_node(check=f"echo numbers clash; {ONE_OF_EACH_NUMBER}", **LOOP)).exits(0)
        assert all(words in calls(repo)[1]["prompt"] for words in ("Work of the user", "numbers clash"))
        assert repo.marks == ["check"] * 3
        for commit in repo.git("rev-list", "--first-parent", "main").split():
            assert "1_work" not in files_on(repo, commit)

    @pytest.mark.parametrize("holder", ["node", "group", "workflow"])
    @pytest.mark.parametrize("where", ["in the worktree", "on the target"])
    def test_without_a_loop_a_person_mends_it(self, repo, where, holder):
        shell_agent(repo, f"{meanwhile(repo, 'touch 1_mine')}; {TAKE_NEXT_NUMBER}")
        keys = {"check": ONE_OF_EACH_NUMBER, "worktree": MERGE}
        group = only_node() | keys
        workflow = {"node": only_node(**keys), "group": {"nodes": {"group": group}}, "workflow": group}[holder]
        error = repo.run(workflow).exits(1).error
        assert (error["type"], numbers_on_main(repo)) == ("MergeError", ["1"])
        repo.resume().exits(1)
        assert numbers_on_main(repo) == ["1"]
        if where == "in the worktree":
            repo.shell(f"{error['hint'].splitlines()[-1]} && mv 1_work 2_work").exits(0)
        else:
            repo.shell("git mv 1_mine 2_mine && git commit -qm renumber").exits(0)
        repo.resume().exits(0)
        assert (numbers_on_main(repo), len(calls(repo)), worktree_folders(repo)) == (["1", "2"], 1, [])

    def test_a_loop_that_ran_out_on_a_broken_target_needs_no_new_round_once_that_is_mended(self, repo):
        shell_agent(repo, f"{meanwhile(repo, 'touch broken')}; echo $CALL >> new")
        repo.run(only_node(check="! test -e broken", worktree=MERGE, repeat={"max": 2})).exits(1)
        repo.shell("git rm -q broken; git commit -qm mended").exits(0)
        repo.resume().exits(0)
        assert (text_on(repo, "main", "new"), len(calls(repo))) == ("1\n2\n", 2)

    def test_the_commands_after_the_last_agent_stand_for_a_missing_check(self, repo):
        shell_agent(repo, f"{meanwhile(repo, 'touch 1_mine')}; {TAKE_NEXT_NUMBER}")
        steps = {
            "before": {"run": "mark before"},
            "edit": agent_node(),
            "edits": {"run": "mark edits; echo x >> tracked.txt"},
            "acts": {"run": "mark acts", "idempotent": False},
            "publishes": {"run": "mark publishes || git push"},
            "fails": {"run": "mark fails; false", "on_error": "continue"},
            "test": {"run": ONE_OF_EACH_NUMBER},
        }
        error = repo.run({"nodes": {"work": {"worktree": MERGE, "nodes": steps}}}).exits(1).error
        assert (error["type"], numbers_on_main(repo)) == ("MergeError", ["1"])
        assert repo.take_marks() == ["before", "edits", "acts", "publishes", "fails", "check", "check"]
        assert (repo.resume().exits(1).error["type"], repo.take_marks()) == ("MergeError", ["check"])
        repo.shell("mv 1_work 2_work", cwd=error["worktree"])
        repo.resume().exits(0)
        assert (numbers_on_main(repo), repo.marks) == (["1", "2"], ["check"])


CONFLICTS = {
    # The user's change, the agent's, its resolution, what it is told, and the files at the end.
    "content": ("echo mine > old", "echo its > old", "echo both > old", "Merge conflict in old", ["old"]),
    "both added": ("echo mine > new", "echo its > new", "echo both > new", "add/add", ["new", "old"]),
    "deleted, and let go": ("rm old", "echo its >> old", "rm old", "old deleted in main", []),
    "deleted, and kept": ("rm old", "echo its >> old", "touch old", "old deleted in main", ["old"]),
    "binary": (r"printf '\0a' > old", r"printf '\0b' > old", r"printf '\0ab' > old", "binary", ["old"]),
    "renamed": ("mv old mine", "mv old its", "rm its; touch mine", "renamed to mine in main", ["mine"]),
}


class TestAConflict:
    @pytest.fixture(autouse=True)
    def _old_file(self, repo):
        commit_files(repo, {"old": "one\ntwo\nthree\n"})

    def agent(self, repo, later_rounds, kind="content"):
        users, agents, *_ = CONFLICTS[kind]
        shell_agent(repo, f"if {meanwhile(repo, users)}; then {agents}; else {later_rounds}; fi")

    @pytest.mark.parametrize("kind", CONFLICTS)
    def test_no_side_wins_until_the_agent_has_resolved_it(self, repo, kind):
        *_, resolution, told, files = CONFLICTS[kind]
        self.agent(repo, f"test $CALL = 2 || {{ {resolution}; }}", kind)
        repo.run(only_node(check="true", **LOOP)).exits(0)
        _, second, third = (call["prompt"] for call in calls(repo))
        assert told in second and "Work of the user" in second and "unresolved conflicts" in third
        assert (files_on(repo, "main"), status(repo)) == ([*files, "tracked.txt"], "")

    @pytest.mark.parametrize("ending", ["git add old", "git commit -qam resolved"])
    def test_the_agent_may_stage_or_commit_its_resolution(self, repo, ending):
        self.agent(repo, f"echo both > old; {ending}")
        repo.run(only_node(check="true", **LOOP)).exits(0)
        assert (text_on(repo, "main", "old"), len(calls(repo))) == ("both\n", 2)

    @pytest.mark.parametrize("careless", ["true", "echo more >> old", "git commit -qam x", "git merge --abort"])
    def test_one_that_stays_unresolved_never_lands_and_a_person_can_finish(self, repo, careless):
        self.agent(repo, careless)
        error = repo.run(only_node(check="true", worktree=MERGE, repeat={"max": 2})).exits(1).error
        assert (error["type"], error["retryable"]) == ("RepeatLimitError", False)
        assert text_on(repo, "main", "old") == "mine\n" and "resolve" in error["hint"]
        repo.shell("sed -i '/^[<=>]/d' old; git add old", cwd=error["worktree"]).exits(0)
        repo.resume().exits(0)
        assert (text_on(repo, "main", "old").split()[:2], len(calls(repo))) == (["its", "mine"], 2)

    def test_a_resume_gives_it_the_round_that_was_missing(self, repo):
        self.agent(repo, "echo both > old")
        repo.run(only_node(check="true", worktree=MERGE, repeat={"max": 1})).exits(1)
        repo.resume().exits(0)
        assert (text_on(repo, "main", "old"), len(calls(repo))) == ("both\n", 2)

    def test_a_kill_while_the_agent_resolves_it(self, repo):
        self.agent(repo, "switch go || { mark waiting; sleep 1000; }; echo both > old")
        running = repo.start_run(only_node(check="true", **LOOP))
        wait_for(lambda: repo.marks)
        kill_everything(repo, running)
        repo.flip("go")
        repo.resume().exits(0)
        assert (text_on(repo, "main", "old"), len(calls(repo))) == ("both\n", 3)
        assert "Work of the user" in calls(repo)[2]["prompt"]

    def test_no_setting_resolves_it_unseen(self, repo):
        for key, value in {"pull.twohead": "ours", "rerere.enabled": "true", "merge.ff": "only"}.items():
            repo.git("config", key, value)
        self.agent(repo, "grep -c '^[<>]' old > $SIDE/markers; echo both > old")
        repo.run(only_node(check="true", **LOOP)).exits(0)
        assert (repo.side / "markers").read_text() == "2\n"

    def test_without_a_loop_retry_stops_and_the_hint_leads_on(self, repo):
        repo.git("config", "merge.ff", "only")
        self.agent(repo, "true")
        steps = {"edit": agent_node(), "build": {"run": "date > built"}}
        repo.write("flow.yaml", {"nodes": {"work": {"worktree": MERGE, "nodes": steps, "check": "! grep '<<' old"}}})
        ran = repo.sandrun("retry", "flow.yaml", "--json").exits(1)
        assert (ran.error["type"], ran.error["retryable"], ran.json["attempt"]) == ("MergeError", False, 1)
        assert "CONFLICT" in repo.shell(ran.error["hint"].splitlines()[-1]).out
        assert "unresolved conflicts in old" in repo.resume().exits(1).error["message"]
        repo.shell("echo both > old; git commit -qam both", cwd=ran.error["worktree"]).exits(0)
        repo.resume().exits(0)
        assert (text_on(repo, "main", "old"), len(calls(repo))) == ("both\n", 1)

    def test_a_loop_further_out_does_not_take_it_for_a_round(self, repo):
        self.agent(repo, "true")
        ran = repo.run({"nodes": {"loop": {"repeat": {"max": 3}, **only_node(worktree=MERGE)}}}).exits(1)
        assert (ran.error["type"], len(calls(repo))) == ("MergeError", 1)


class TestANamedTarget:
    WORK = "test ! -e day-job; touch new"

    @pytest.fixture(autouse=True)
    def _on_another_branch(self, repo):
        repo.git("switch", "--quiet", "--create", "day-job")
        commit_files(repo, {"day-job": ""})

    def test_the_worktree_starts_from_it_and_the_checkout_stays(self, repo):
        repo.git("switch", "--quiet", "--detach")
        workflow = {"inputs": {"onto": {"default": "main"}}, **in_worktree(self.WORK, {"merge": "{{ inputs.onto }}"})}
        assert "1 commit into main" in repo.run(workflow).exits(0).err
        assert (files_on(repo, "main"), (repo.dir / "new").exists()) == (["new", "tracked.txt"], False)

    def test_one_that_is_checked_out_elsewhere_gets_its_files_there(self, repo):
        repo.git("worktree", "add", "--quiet", repo.side / "main", "main")
        repo.run(in_worktree(self.WORK, {"merge": "main"})).exits(0)
        assert (repo.side / "main/new").exists() and repo.git("-C", repo.side / "main", "status", "-s") == ""

    def test_one_that_only_a_remote_has(self, repo):
        repo.git("clone", "--quiet", ".", clone := repo.side / "clone")
        repo.write("flow.yaml", in_worktree(self.WORK, {"merge": "main"}))
        repo.sandrun("run", repo.dir / "flow.yaml", cwd=clone).exits(0)
        assert repo.git("-C", clone, "diff", "--name-only", "main@{upstream}", "main") == "new\n"

    @pytest.mark.parametrize("name", ["--force", "a b", "HEAD"])
    def test_what_is_no_name_is_refused(self, repo, name):
        assert "flow.yaml:" in repo.run(in_worktree("mark ran", {"merge": name})).exits(2).err

    def test_a_missing_one_is_refused_before_any_node_runs(self, repo):
        ran = repo.run(in_worktree("mark ran", {"merge": "mian"})).exits(2)
        assert ("there is no branch `mian`" in ran.err, repo.marks) == (True, [])

    def test_a_missing_one_that_a_command_could_make_fails_only_the_node(self, repo):
        nodes = {"first": {"run": "git branch made"}, **in_worktree("touch new", {"merge": "made"})["nodes"]}
        nodes["other"] = {"run": "mark ran", "worktree": {"merge": "missing"}}
        assert "there is no branch `missing`" in repo.run({"nodes": nodes}).exits(1).error["message"]
        assert ("new" in files_on(repo, "made"), repo.marks) == (True, [])
        assert branches(repo) == ["day-job", "made", "main"]


class TestLayouts:
    CLASH = """
        if [ $CALL = 1 ]; then touch $SIDE/$TASK; await a; await b; echo $TASK >> tracked.txt; fi
        sed -i '/^[<=>]/d' tracked.txt"""

    def land_two_that_conflict(self, repo, check="true", **keys):
        ran = repo.run({**only_node(**ITEMS, **LOOP, check=check), **keys}).exits(0)
        assert sorted((repo.dir / "tracked.txt").read_text().split()) == ["a", "b", "original"]
        assert (status(repo), worktree_folders(repo)) == ("", []), ran.err

    def sign(self, repo):
        repo.command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key := repo.root / "user/key").exits(0)
        for name, value in {"gpg.format": "ssh", "user.signingKey": key, "commit.gpgSign": "true"}.items():
            repo.git("config", name, value)

    def unsigned(self, repo, since):
        commits = repo.git("rev-list", f"{since}..main").split()
        return [each for each in commits if "\ngpgsig " not in repo.git("cat-file", "commit", each)]

    @needs("ssh-keygen")
    @pytest.mark.parametrize("is_sandboxed", [False, True])
    def test_signing_and_a_sandbox(self, repo, request, is_sandboxed):
        self.sign(repo)
        start, keys = repo.git("rev-parse", "HEAD").strip(), {}
        if is_sandboxed:
            mounts = [{"path": str(repo.side), "writable": True}, str(repo.bin)]
            keys = {"sandbox": {**request.getfixturevalue("bubblewrap"), "mounts": mounts}}
            keys["env"] = {"SIDE": str(repo.side)}
        shell_agent(repo, self.CLASH)
        self.land_two_that_conflict(repo, **keys)
        assert self.unsigned(repo, start) == []

    def test_a_conflict_in_each_kind_of_sandbox(self, repo, box):
        script = 'sed -i "/^[<=>]/d" tracked.txt; grep -qx "$LINE" tracked.txt || echo "$LINE" >> tracked.txt'
        worktree = {"merge": True, "base": repo.git("rev-parse", "HEAD").strip()}
        keys = {"for_each": ["a", "b"], "env": {"LINE": "{{ item }}"}, "repeat": {"max": 2}, "check": "true"}
        repo.run({"sandbox": box, **in_worktree(script, worktree, **keys)}).exits(0)
        assert (sorted(text_on(repo, "main", "tracked.txt").split()), status(repo)) == (["a", "b", "original"], "")

    def test_a_red_merge_in_a_sandbox(self, repo, bubblewrap):
        shell_agent(repo, f"test $CALL = 1 && {{ {BOTH_BEGIN}; }}; {TAKE_NEXT_NUMBER}")
        sandbox = {**bubblewrap, "mounts": [{"path": str(repo.side), "writable": True}, str(repo.bin)]}
        workflow = only_node(**ITEMS, **LOOP, check=ONE_OF_EACH_NUMBER)
        repo.run({**workflow, "sandbox": sandbox, "env": {"SIDE": str(repo.side)}}).exits(0)
        assert (numbers_on_main(repo), len(calls(repo)), status(repo)) == (["1", "2"], 3, "")

    def test_a_separate_git_folder(self, repo):
        repo.git("init", "--quiet", f"--separate-git-dir={repo.side}/store.git")
        shell_agent(repo, self.CLASH)
        self.land_two_that_conflict(repo)

    @needs("git-lfs")
    def test_the_check_sees_the_targets_lfs_files(self, repo):
        repo.shell("git lfs install --local && git lfs track '*.bin'").exits(0)
        repo.commit()
        shell_agent(repo, f"{meanwhile(repo, 'echo mine > mine.bin')}; echo its > its.bin")
        repo.run(only_node(worktree=MERGE, check="mark $(cat *.bin)")).exits(0)
        assert (repo.marks, (repo.dir / "its.bin").read_text()) == (["its", "its mine"], "its\n")
        assert text_on(repo, "main", "its.bin").startswith("version ")


ADD = "git submodule -q add $SIDE/library"


CHANGES = {
    # What the user does, and the versions that the check of the merge must see.
    "moved": ("cd one; echo 2 > version; git commit -qam 2; cd ..", "2"),
    "added": (f"{ADD} two", "1 1"),
    "removed": ("git rm -q one", ""),
}


class TestSubmodules:
    @pytest.fixture(autouse=True)
    def _with_a_submodule(self, repo):
        repo.git("config", "--global", "protocol.file.allow", "always")
        library = "git init -q library; cd library; echo 1 > version; git add .; git commit -qm 1"
        repo.shell(library, cwd=repo.side).exits(0)
        repo.shell(f"{ADD} one; git commit -qm submodule").exits(0)

    @pytest.mark.parametrize("conflicts", [False, True])
    @pytest.mark.parametrize("change", CHANGES)
    def test_the_check_sees_them_as_the_target_has_them(self, repo, change, conflicts):
        users, seen = CHANGES[change]
        users += "; echo mine > new" * conflicts
        shell_agent(repo, f"{meanwhile(repo, users)}; echo its > new")
        ran = repo.run(only_node(check="mark $(cat */version)", **LOOP)).exits(0)
        assert (repo.marks, status(repo), worktree_folders(repo)) == (["1", seen], "", []), ran.err
        assert repo.git("diff", "--name-only", "main^", "main") == "new\n"

    def test_a_commit_that_the_checkout_has_not_fetched_is_not_undone(self, repo):
        bump = "(cd $SIDE/library; echo 2 > version; git commit -qam 2); git submodule -q deinit --all; " + (
            "git update-index --cacheinfo 160000,$(git -C $SIDE/library rev-parse HEAD),one"
        )
        shell_agent(repo, f"{meanwhile(repo, bump)}; touch new")
        error = repo.run(only_node(check="mark $(cat */version)", worktree=MERGE)).exits(1).error
        repo.shell(error["hint"].split("`")[1]).exits(0)
        repo.resume().exits(0)
        assert (repo.marks, (repo.dir / "one/version").read_text(), status(repo)) == (["1", "2"], "2\n", "")


OWN_FILES = {"run": 'git add -AN; mark $(git diff --name-only "$BASE")', "env": {"BASE": "{{ worktree.base }}"}}


class TestWhatTheTargetBringsIsNotTheWorktreesOwn:
    def test_in_the_check_of_a_merge(self, repo):
        shell_agent(repo, f"{meanwhile(repo, 'touch mine')}; touch new")
        repo.run(only_node(worktree=MERGE, check=OWN_FILES)).exits(0)
        assert repo.marks == ["new", "new"]

    def test_in_the_round_after_a_conflict(self, repo):
        commit_files(repo, {"test_a.py": "old\n"})
        shell_agent(repo, f"{meanwhile(repo, 'echo mine | tee new test_a.py')}; echo its > new")
        repo.run(only_node(check=OWN_FILES, protect=True, **LOOP)).exits(0)
        assert (set(repo.marks), len(calls(repo))) == ({"new"}, 2)

    def test_after_the_user_has_merged_it_in_and_resumed(self, repo):
        shell_agent(repo, f"{meanwhile(repo, 'echo mine | tee new mine')}; echo its > new")
        repo.run(only_node(worktree=MERGE, check=OWN_FILES, prompt="work {{ worktree.base }}")).exits(1)
        repo.shell(f"git -C {worktree_folders(repo)[0]} merge -q -X ours --no-edit main").exits(0)
        repo.resume().exits(0)
        assert (repo.marks, len(calls(repo))) == (["new", "new"], 1)

    def test_a_copy_that_the_user_has_committed_is_not_blamed_on_a_node(self, repo):
        repo.write("local.cfg", "mine\n")
        merge = "git merge -q --no-edit main"
        shell_agent(repo, f"{meanwhile(repo, ':')}; rm local.cfg; {merge}; touch new")
        repo.run(only_node(worktree={"merge": True, "copy": ["local.cfg"]})).exits(0)
        assert "new" in files_on(repo, "main")


@pytest.mark.parametrize(
    ("on_the_worktree", "on_the_command", "runs", "is_told"),
    [
        ({}, {}, 2, True),
        ({}, {"idempotent": True}, 2, False),
        ({}, {"idempotent": False}, 1, False),
        ({"check": "true"}, {}, 1, False),
    ],
)
def test_the_user_is_told_how_to_keep_a_command_from_running_again(
    repo, on_the_worktree, on_the_command, runs, is_told
):
    shell_agent(repo, f"{meanwhile(repo, 'touch mine')}; touch new")
    steps = {"edit": agent_node(), "deploy": {"run": "mark deploy", **on_the_command}}
    ran = repo.run({"nodes": {"work": {"worktree": MERGE, "nodes": steps, **on_the_worktree}}}).exits(0)
    assert (len(repo.marks), "a `check`, or deploy `idempotent: false`" in ran.err) == (runs, is_told)
