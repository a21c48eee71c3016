"""An agent call's verdict, its clocks, and its settings."""

import pytest

from tests.support.agents import SIGNAL, calls, fake_claude, one_agent, text_agent


class TestTheDetailOfAFailure:
    def test_is_stderr(self, project):
        fake_claude(project, 'say("ordinary output"); print("from stderr", file=sys.stderr); fail("from the result")')
        error = project.run(one_agent()).exits(1).error
        assert (error["detail"], error["detail_source"]) == ("from stderr", "stderr")
        assert error["reported"] == "from the result"
        assert error["message"] == "claude exited with code 1:\nfrom stderr"

    def test_is_the_result_event_if_stderr_is_blank(self, project):
        fake_claude(project, 'say("ordinary output"); print(" \\n\\t", file=sys.stderr); fail("from the result")')
        error = project.run(one_agent()).exits(1).error
        assert (error["detail"], error["detail_source"], error["reported"]) == ("from the result", "result", None)

    def test_is_the_last_20_non_empty_lines_if_there_is_neither(self, project):
        fake_claude(project, 'for number in range(1, 51): print(f"line {number}\\n\\n  ")\nsys.exit(7)')
        error = project.run(one_agent()).exits(1).error
        assert error["detail"] == "\n".join(f"line {number}" for number in range(31, 51))
        assert (error["detail_source"], error["exit_code"]) == ("stdout", 7)

    def test_says_so_if_nothing_was_printed(self, project):
        error = project.run(text_agent(project, "sys.exit(3)")).exits(1).error
        assert error["message"] == "mine exited with code 3, and printed nothing"

    def test_shows_both_ends_of_a_very_long_stderr_and_where_the_rest_is(self, project):
        script = 'sys.stderr.write("first\\n" + "noise\\n" * 500_000 + "last\\n"); sys.exit(1)'
        error = project.run(text_agent(project, script)).exits(1).error
        assert error["detail"].startswith("first\n") and error["detail"].endswith("\nlast")
        assert f"{error['log']}/stderr.log" in error["detail"]
        assert len(error["detail"]) < 10_000


@pytest.mark.parametrize("script", ['fail("overloaded", 529)', "sys.exit(0)", "hang()"])
def test_a_failed_call_is_made_once(project, script):
    fake_claude(project, script)
    workflow = one_agent(idle_timeout="2s")
    workflow["nodes"]["after"] = {"run": "mark after"}
    ran = project.run(workflow).exits(1)
    assert len(calls(project)) == 1
    assert ran.statuses == {"ask": "failed", "after": "pending"}


class TestWhatWorks:
    @pytest.mark.parametrize("stream", ["stderr", "stdout"])
    @pytest.mark.slow
    def test_activity_on_one_stream_without_newlines_is_not_idleness(self, project, stream):
        script = f'for _ in range(80): sys.{stream}.write("."); time.sleep(0.05)\nprint("answer")'
        assert project.run(text_agent(project, script, idle_timeout="2s")).exits(0).output.endswith("answer")

    @pytest.mark.parametrize("finish", ['answer("Done.")', f'say("Done. {SIGNAL}")'])
    def test_an_agent_that_finishes_and_then_hangs_succeeds_with_a_warning(self, project, finish):
        fake_claude(project, f"{finish}\nwhile True: print('noise', file=sys.stderr); time.sleep(0.02)")
        ran = project.run(one_agent(), "--completion-timeout", "200ms").exits(0)
        assert ran.output.startswith("Done.")
        assert "warning: claude had finished but did not exit" in ran.err

    def test_what_it_says_on_being_ended_does_not_spoil_its_answer(self, project):
        fake_claude(project, 'import signal; signal.signal(15, lambda *_: fail("aborted")); answer("Done."); hang()')
        assert project.run(one_agent(completion_timeout="200ms")).exits(0).output == "Done."

    def test_a_text_agent_that_gives_its_own_signal_and_hangs_succeeds(self, project):
        workflow = text_agent(project, 'print("Work.\\nFINI"); time.sleep(1000)', completion_signal=["END", "FINI"])
        assert project.run(workflow, "--completion-timeout", "0.2").exits(0).output == "Work.\nFINI"

    def test_a_child_that_holds_the_pipe_does_not_hold_the_node(self, project):
        fake_claude(project, 'os.system("setsid sleep 1000 &"); answer("Done.")')
        ran = project.run(one_agent(completion_timeout="none")).exits(0)
        assert ran.output == "Done." and "warning" not in ran.err

    def test_invalid_utf8_and_lone_surrogates_are_replaced(self, project):
        line = rb'{"type": "result", "result": "a\xff b\\ud83d c\xc3\xa9"}'.decode()
        fake_claude(project, f"os.write(1, b'\\xff\\xfe\\n' + b'{line}')")
        assert project.run(one_agent()).exits(0).output == "a\ufffd b? c\u00e9"

    def test_events_of_an_unknown_shape_are_passed_over(self, project):
        script = """
            print('[1]\\nnull\\n{"type": []}\\n{"type": "assistant", "message": {"content": 3}}\\n' + "[" * 100_000)
            answer("Done.", permission_denials=7, modelUsage=[1])
        """
        fake_claude(project, script)
        assert project.run(one_agent()).exits(0).output == "Done."

    @pytest.mark.slow
    def test_a_50_mb_line_is_an_answer_like_any_other(self, project):
        fake_claude(project, 'result("x" * 50_000_000 + "end")')
        ran = project.run(one_agent()).exits(0)
        assert ran.output == "x" * 50_000_000 + "end"
        assert ran.nodes["ask"]["output_file"].endswith("output.txt")

    @pytest.mark.parametrize(
        ("script", "answer"), [("print(len(sys.stdin.read()))", "1000000"), ("print('deaf')", "deaf")]
    )
    def test_a_1_mb_prompt_whether_or_not_the_cli_reads_it(self, project, script, answer):
        assert project.run(text_agent(project, script, prompt="{{ 'x' * 1000000 }}")).exits(0).output == answer

    def test_a_signal_that_does_not_count_is_explained(self, project):
        fake_claude(project, f'answer("{SIGNAL} Anything else?")')
        assert "did not count, as it is not the last thing in the message" in project.run(one_agent()).exits(0).err

    def test_a_tool_call_without_an_answer_is_work(self, project):
        fake_claude(project, 'tool(); result("")')
        assert project.run(one_agent()).exits(0).output == ""


class TestWhatFails:
    @pytest.mark.slow
    def test_silence_after_partial_output(self, project):
        fake_claude(project, 'say("Let me look."); tool("Grep"); hang()')
        error = project.run(one_agent(), "--idle-timeout", "2s").exits(1).error
        assert (error["type"], error["retryable"]) == ("IdleTimeoutError", True)
        assert "the last thing seen was: a tool call, Grep" in error["message"]

    @pytest.mark.parametrize("script", ["pass", "print('  ')"])
    def test_exit_0_with_no_output(self, project, script):
        assert "neither an answer nor a tool call" in project.run(text_agent(project, script)).exits(1).err

    def test_exit_0_before_the_final_event(self, project):
        fake_claude(project, f'say("Done. {SIGNAL}")')
        assert "stopped short of its final event" in project.run(one_agent()).exits(1).err

    @pytest.mark.parametrize(
        "script",
        [
            f'say("I will print {SIGNAL} when I am done.")',
            f'say("`{SIGNAL}`")',
            f'emit(type="user", message={{"content": [{{"type": "tool_result", "content": "{SIGNAL}"}}]}})',
            f'emit(type="assistant", parent_tool_use_id="1", message={{"content": "{SIGNAL}"}})',
            f'say("{SIGNAL}"); time.sleep(0.01); tool()',
        ],
    )
    @pytest.mark.slow
    def test_a_signal_that_is_only_quoted_and_then_silence(self, project, script):
        fake_claude(project, f"{script}; hang()")
        ran = project.run(one_agent(idle_timeout="2s", completion_timeout="1s")).exits(1)
        assert ran.error["type"] == "IdleTimeoutError"
        assert ("signal did not count, as" in ran.error["message"]) == script.startswith("say")

    def test_an_exit_code_that_the_stream_belies(self, project):
        fake_claude(project, 'answer("Done."); sys.exit(3)')
        assert "exited with code 3, although its stream reported success" in project.run(one_agent()).exits(1).err

    @pytest.mark.slow
    def test_a_timeout_among_retries_has_their_kind(self, project):
        fake_claude(project, "retry(529); hang()")
        error = project.run(one_agent(idle_timeout="2s")).exits(1).error
        assert (error["type"], error["kind"], error["retryable"]) == ("IdleTimeoutError", "server", True)

    def test_an_error_and_then_a_hang(self, project):
        fake_claude(project, 'result("No credit.", is_error=True); hang()')
        error = project.run(one_agent(completion_timeout=0.1)).exits(1).error
        assert (error["type"], error["detail"]) == ("AgentError", "No credit.")

    def test_an_agent_that_is_busy_past_its_timeout(self, project):
        fake_claude(project, "while True: tool(); time.sleep(0.05)")
        assert project.run(one_agent(timeout="500ms")).exits(1).error["type"] == "NodeTimeoutError"

    def test_an_event_line_past_the_limit(self, project):
        fake_claude(project, 'while True: sys.stdout.write("x" * 2**20)')
        assert "longer than the limit of 64 MiB" in project.run(one_agent()).exits(1).err


class TestTheStallClock:
    def test_stops_at_a_second_401(self, project):
        fake_claude(project, "retry(401); retry(401); hang()")
        error = project.run(one_agent(stall_timeout="none")).exits(1).error
        assert ("HTTP 401" in error["detail"], error["retryable"]) == (True, False)

    def test_stops_at_a_wait_that_would_pass_it_and_gives_that_wait_if_it_is_the_apis(self, project):
        fake_claude(project, "retry(429, 120_000); hang()")
        error = project.run(one_agent()).exits(1).error
        assert (error["kind"], error["retryable"]) == ("rate_limit", True)
        assert 60 < error["retry_after"] <= 120

    def test_does_not_take_the_clis_own_backoff_for_a_reset(self, project):
        fake_claude(project, "retry(429, 35_000); hang()")
        assert project.run(one_agent(stall_timeout="10s")).exits(1).error["retry_at"] is None

    def test_stops_at_the_first_notice_past_it(self, project):
        fake_claude(project, "while True: retry(500); time.sleep(0.05)")
        error = project.run(one_agent(), "--stall-timeout", "300ms").exits(1).error
        assert "kept retrying" in error["message"] and error["retryable"] is True

    @pytest.mark.slow
    def test_is_reset_by_progress_and_not_rung_by_silence(self, project):
        fake_claude(project, 'retry(401); time.sleep(0.5); tool(); retry(401); time.sleep(0.5); answer("Done.")')
        assert project.run(one_agent(stall_timeout="200ms")).exits(0).output == "Done."


class TestSettings:
    WORKFLOW = """
        defaults: {agent: codex, model: codex-model}
        nodes:
          a: {prompt: one, args: [--for-codex]}
          b: {prompt: two, agent: claude, args: [--for-claude], model: 4.10}
          c: {prompt: three, agent: claude}
    """

    def extra_arguments(self, project, *flags):
        fake_claude(project, 'answer("Done.")')
        project.run(self.WORKFLOW, *flags).exits(0)
        return [[word for word in call["argv"] if word.startswith(("--model", "--for"))] for call in calls(project)]

    def test_agent_flag_drops_what_was_meant_for_another_provider(self, project):
        assert self.extra_arguments(project, "--agent", "claude") == [[], ["--model=4.10", "--for-claude"], []]

    def test_agent_flag_keeps_what_the_defaults_give_that_provider(self, project):
        fake_claude(project, 'answer("Done.")')
        defaults = {"agent": "claude", "model": "m", "args": ["--for-claude"]}
        workflow = {"defaults": defaults, "nodes": {"a": {"prompt": "one", "agent": "codex", "model": "other"}}}
        project.run(workflow, "--agent", "claude").exits(0)
        assert {"--model=m", "--for-claude"} <= set(calls(project)[0]["argv"])

    def test_model_flag_beats_the_file(self, project):
        arguments = self.extra_arguments(project, "--agent", "claude", "--model", "m")
        assert arguments == [["--model=m"], ["--model=m", "--for-claude"], ["--model=m"]]

    def test_a_declared_provider_gets_its_arguments_and_settings(self, project):
        script = 'print(sys.argv[1:], os.environ["SANDRUN_MODEL"], os.environ["SANDRUN_PERMISSIONS"])'
        workflow = text_agent(project, script, args=["b c"], model="m", permissions="full")
        assert project.run(workflow).exits(0).output == "['b c'] m full"

    def test_a_declared_provider_can_speak_a_built_in_format(self, project):
        fake_claude(project, 'answer("Done.")')
        workflow = {"providers": {"mine": {"command": ["claude", "--own"], "format": "claude"}}, **one_agent("mine")}
        assert project.run(workflow).exits(0).output == "Done."
        assert calls(project)[0]["argv"] == ["--own"]

    def test_only_values_are_escaped_for_the_cli(self, project):
        fake_claude(project, 'answer("Done.")')
        workflow = {"inputs": {"v": {}}, **one_agent(prompt="{{ inputs.v }} @own.md {{ '@trusted.md' | safe }}")}
        project.write("x.txt", "private")
        project.run(workflow, "-i", "v=/usage @x.txt a@b.c @@ -1 @@").exits(0)
        assert calls(project)[0]["prompt"].startswith(" /usage \\@x.txt a@b.c @@ -1 ")
        assert calls(project)[0]["prompt"].endswith(" @own.md @trusted.md")
