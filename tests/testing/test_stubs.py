"""A stub replaces the call and nothing around it."""

from tests.support.agents import SIGNAL
from tests.support.cases import all_pass, failures, run_cases


def test_stubs_pass_through_output_schema_and_expect(project):
    workflow = """
        nodes:
          a:
            agent: claude
            prompt: Hi.
            output_schema: {type: object, required: [n], properties: {n: {type: integer}}}
            expect: {changes: true, files: ["{{ run.artifacts }}/report"]}
        output: "{{ nodes.a.output.n + 1 }}"
    """
    cases = """
        as data:
          stubs: {a: {output: {n: 1}, files: &both {code: x, "{{ run.artifacts }}/report": x}}}
          expect: {output: 2}
        in prose: {stubs: {a: {output: 'Here: {"n": 2}', files: *both}}, expect: {output: 3}}
        wrong shape: {stubs: {a: {output: {n: one}, files: *both}}, expect: {error: OutputError}}
        no report: {stubs: {a: {output: {n: 1}, files: {code: x}}}, expect: {error: {message: {contains: report}}}}
        no change:
          stubs: {a: {output: {n: 1}, files: {"{{ run.artifacts }}/report": x}}}
          expect: {error: ExpectationError}
    """
    all_pass(project, workflow, cases)


def test_each_kind_gives_the_output_and_the_error_that_it_would(project):
    workflow = """
        nodes:
          agent: {agent: claude, prompt: Hi., on_error: continue}
          run: {run: [tool, "{{ env.WHO }}"], stdin: text, on_error: continue}
          http: {http: {method: POST, url: "http://127.0.0.1:1/", json: {a: 1}}, on_error: continue}
        output: ["{{ nodes.run.stdout }}", "{{ nodes.run.exit_code }}"]
    """
    cases = """
        good:
          env: {WHO: me}
          stubs: {agent: 1.10, run: "out\\n", http: {output: {n: 1.10, ok: true, none: null}}}
          expect:
            nodes: {agent: {output: "1.10"}, run: {output: out}, http: {output: {n: 1.1, ok: true, none: null}}}
            prompts: {run: "tool me\\ntext", http: {contains: [POST, '{"a": 1}']}}
        bad:
          env: {WHO: me}
          stubs: {agent: {error: IdleTimeoutError}, run: {exit_code: 3, stdout: out}, http: {error: server}}
          expect:
            output: [out, 3]
            nodes:
              agent: {error: IdleTimeoutError, handled: continue}
              run: {error: CommandError}
              http: {error: {type: HttpError, kind: server}}
        a template still fails: {stubs: {agent: {}, run: {}, http: {}}, expect: {error: TemplateError}}
    """
    all_pass(project, workflow, cases)


def test_questions(project):
    workflow = """
        nodes: {gate: {ask: "Go {{ 1 + 1 }}?"}, go: {value: "{{ nodes.gate.output.message }}"}}
        finally: {tidy: {value: 1}}
    """
    cases = """
        approved: {stubs: {gate: {choice: approve, message: Fine.}}, expect: {output: Fine., prompts: {gate: Go 2?}}}
        rejected: {stubs: {gate: reject}, expect: {error: RejectedError, nodes: {tidy: succeeded}}}
        open: {stubs: {gate: {unfinished: true}}, expect: {status: waiting, nodes: {gate: waiting, tidy: pending}}}
    """
    all_pass(project, workflow, cases)


def test_agent_lists_sessions_and_budgets(project):
    workflow = """
        budget: {tokens: 1}
        nodes:
          a: {agent: [claude, codex], prompt: Hi.}
          b: {prompt: More., agent: [claude, codex], session: {continue: a}}
    """
    cases = """
        hands over:
          stubs: {a: [{error: rate_limit}, Hello.], b: {}}
          expect: {nodes: {a: {agent: codex, calls: 2}, b: {agent: codex}}}
        not for the agent's own fault: {stubs: {a: {exit_code: 1}}, expect: {status: failed, nodes: {a: {calls: 1}}}}
        over budget: {stubs: {a: {usage: {tokens: 2}}}, expect: {error: BudgetError}}
    """
    all_pass(project, workflow, cases)


def test_rounds_and_items_take_the_narrowest_name(project):
    workflow = """
        nodes:
          each:
            for_each: [a, b, c]
            repeat: {max: 2}
            nodes:
              work: {agent: claude, prompt: "{{ item }}"}
            on_error: {then: recover, branch: {rescue: {run: "true"}}}
    """
    cases = f"""
        in turn:
          stubs: {{work: [one, &done {SIGNAL}, *done, four, *done]}}
          expect: {{nodes: {{"work[1]": {{calls: 1}}, "work[2]#1": {{output: four}}, work: {{calls: 5}}}}}}
        by name:
          stubs: {{work: *done, "work[1]": [one, *done], "work[2]": never, "work[2]#2": last, "rescue[2]": {{}}}}
          expect:
            nodes:
              work[0]: {{calls: 1, status: succeeded}}
              work[1]: {{calls: 2}}
              work[2]: {{output: last}}
              each[2]: {{handled: branch}}
            prompts: {{"work[1]": b}}
    """
    all_pass(project, workflow, cases)
    found = failures(run_cases(project, workflow, "short: {stubs: {work: [one]}}"))
    assert "`work[0]#2` was reached and has no stub left" in found["short"]


def test_a_failure_cancels_an_unfinished_sibling(project):
    workflow = "nodes: {slow: {run: 'true'}, bad: {needs: [], run: 'true'}}"
    cases = """
        c:
          stubs: {slow: {unfinished: true}, bad: {exit_code: 1}}
          expect: {status: failed, nodes: {slow: cancelled}}
    """
    all_pass(project, workflow, cases)


def test_worktrees_are_merged_and_can_conflict(project):
    workflow = """
        nodes:
          edit: {for_each: [a, b], worktree: {merge: true}, agent: claude, prompt: Hi.}
          show: {run: cat a b}
    """
    cases = """
        apart: {stubs: {edit: {files: {"{{ item }}": x}}}, real: [show], expect: {output: xx}}
        conflict: {stubs: {"edit[0]": {files: {a: x}}, "edit[1]": {files: {a: y}}}, expect: {error: MergeError}}
    """
    all_pass(project, workflow, cases)


def test_stubs_expectations_and_coverage_see_inside_used_files(project):
    project.write("parts/rules.md", "Be brief.")
    project.write("parts/check.md", "Check {{ inputs.what }}. {% include 'rules.md' %}")
    inner = """
        inputs: {what: {}}
        sandbox: {mounts: [/no/such/folder]}
        nodes:
          check: {agent: claude, prompt_file: check.md}
          alarm: {when: nodes.check.output == 'bad', fail: It is bad.}
        output: "{{ nodes.check.output }}"
    """
    project.write("parts/review.yaml", inner)
    workflow = """
        nodes:
          one: {uses: parts/review.yaml, with: {what: docs}}
          many: {for_each: [a, b], uses: parts/review.yaml, with: {what: "{{ item }}"}}
    """
    cases = """
        good:
          stubs: {one/check: fine, many/check: [first, second]}
          expect:
            output: [first, second]
            nodes: {one: {output: fine}, one/alarm: skipped}
            prompts: {one/check: Check docs. Be brief., "many/check[1]": {contains: Check b.}}
        bad:
          stubs: {one/check: fine, many/check: fine, "many/check[1]": bad}
          expect: {error: {node: "many/alarm[1]"}}
    """
    assert "no case reached: one/alarm\n" in all_pass(project, workflow, cases)
    refusal = run_cases(project, workflow, "c: {stubs: {check: x, many: x}}").exits(2).err
    assert "did you mean `one/check`?" in refusal and "name the nodes inside it: many/check" in refusal
