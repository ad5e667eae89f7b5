import json
import os
import subprocess

import pytest

import tts_async
from tests.harness import PRICE_SETTING, get_prompt, make_error_response
from tts_async import InputError
from tts_async.cli.solve import read_questions, solve_and_print
from tts_async.commands.discover import bind_job_to_servers
from tts_async.commands.questions import build_questions, parse_piped_questions
from tts_async.commands.solve import SolveConfig, build_solve_inputs, load_models
from tts_async.config.loader import load_job
from tts_async.pipeline.solution import Support, Vote, select_answer
from tts_async.utils.hashing import stable_hash

REPLY_WITHOUT_FINAL_ANSWER = "It depends."  # It avoids starting a grading process.


def solve_directly(harness, questions, **options):
    return tts_async.solve(
        questions,
        harness.job_path,
        **{"method": "direct", "out": harness.run_directory, "quiet": True} | options,
    )


def remove_experiments(harness):
    harness.job_path.write_text(harness.job_path.read_text().partition("[benchmarks.p]")[0])


@pytest.mark.slow
def test_solve_prints_answer_votes_and_cost(harness):
    harness.write_job(price=PRICE_SETTING, models='["mix"]')
    replies = ["\\boxed{7}", "\\boxed{0.5}"]
    harness.server.script = lambda body: "\x1b[2J" + (replies.pop() if replies else "\\boxed{\\frac{1}{2}}")
    process = harness.start_command("solve", "--states", 2, "--population", 3, stdin=subprocess.PIPE)
    stdout, _ = process.communicate("What is half of one?")
    assert process.returncode == 0
    assert "Answer: \\frac{1}{2}" in stdout
    vote_lines = stdout.split("all states\n")[1].splitlines()[:2]
    assert [line.split()[1:] for line in vote_lines] == [["3", "5"], ["0", "1"]]
    assert "Cost: $0.030, 6 calls" in stdout
    assert "\x1b" not in stdout
    status = json.loads(next(harness.directory.glob("runs/solve-*/status.json")).read_text())
    assert status["spend"]["budget_usd"] == 1


@pytest.mark.slow
def test_piped_jsonl_prints_one_line_per_question(harness):
    remove_experiments(harness)
    harness.server.script = lambda body: "\x9b\u202e \\boxed{1}"
    rows = [{"id": name, "question": f"{name}?", "answer": gold} for name, gold in (("z", "1"), ("y", "2"))]
    process = harness.start_command("solve", "--method", "direct", stdin=subprocess.PIPE)
    stdout, _ = process.communicate("\n".join(map(json.dumps, rows)))
    assert (process.returncode, stdout.isascii()) == (0, True)
    lines = [json.loads(line) for line in stdout.splitlines()]
    assert [(line["id"], line["correct"], line["calls"], line["usd"]) for line in lines] == [
        ("z", True, 1, None),
        ("y", False, 1, None),
    ]
    assert lines[0]["text"] == "\x9b\u202e \\boxed{1}"
    assert lines[0]["support"] == [{"answer": "1", "votes": 1, "all_states": 1}]


@pytest.mark.parametrize(
    ("piped", "expected"),
    [
        (b'{"question": "One?"}', ["One?"]),
        ('[\n {"Problem": "One?"},\n {"Problem": "Two?"}]'.encode("utf-16"), ["One?", "Two?"]),
        (b"\xef\xbb\xbfid;question\r\n1;One?\r\n2;Two?\r\n", ["One?", "Two?"]),
        (b'```jsonl\n{"question": "One?"}\n```', ["One?"]),
        (b"Week 3,,\n,,\nid,question,answer\n1,One?,1", ["One?"]),
        (b"Name the parts:\nproblem, method, result", None),
        (b"Problem\nFind x, then y.", None),
        (b"{1, 2, 3} has how many subsets?", None),
        (b'["b", "a"] is to be sorted.', None),
        (b'"Why?"', None),
        (b'{"train": [[1]], "test": [[2]]}\nWhat is the rule?', None),
    ],
)
def test_pipe_is_detected_as_file_or_question(piped, expected):
    parsed = parse_piped_questions(piped)
    assert [problem.question for problem in parsed.problems] == (expected or [piped.decode()])
    assert parsed.is_batch == bool(expected)


def test_unreadable_file_is_not_sent_as_question(tmp_path):
    with pytest.raises(InputError, match=r"^stdin, line 2"):
        parse_piped_questions(b'{"question": "One?"}\n{"question": "Two?\\q"}')
    with pytest.raises(InputError, match="no 'question'"):
        parse_piped_questions(b'{"q": "One?"}\n{"q": "Two?"}')
    with pytest.raises(InputError, match="cannot be read"):
        read_questions(str(tmp_path / "misspelt.jsonl"))
    for strings in b'["One?", "Two?"]\n', b'"One?"\n"Two?"\n', b'"One?"\n' * 20_000:
        with pytest.raises(InputError, match="is not a JSON object"):
            parse_piped_questions(strings)
    (spreadsheet := tmp_path / "my questions.xlsx").touch()
    with pytest.raises(InputError, match="unsupported file type"):
        read_questions(str(spreadsheet))
    with pytest.raises(InputError, match="pass a Path"):
        tts_async.solve("questions.csv")
    for question in "How would you parse data.csv", "x" * 5000, "a\0b":
        assert not read_questions(question).is_batch


def test_named_pipe_is_read_like_stdin():
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd), os.fdopen(write_fd, "w") as writer:
        writer.write('{"question": "One?"}')
        writer.close()
        assert [problem.question for problem in read_questions(f"/dev/fd/{read_fd}").problems] == ["One?"]


def test_question_is_decoded_as_utf8():
    assert read_questions("\ufeff2 + 2?").problems[0].question == "2 + 2?"
    with pytest.raises(InputError, match="byte 3"):
        read_questions("caf\udce9")


def test_usage_is_per_question_and_repeats_are_free(harness, capsys, monkeypatch):
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.25")
    harness.server.script = lambda body: REPLY_WITHOUT_FINAL_ANSWER
    one, two, repeated = solve_directly(harness, ["One?", "Two?", "One?"])
    assert (one, two.question, two.calls, two.usd) == (repeated, "Two?", 1, pytest.approx(0.005))
    assert (two.input_tokens, two.output_tokens, two.incomplete) == (10, 50, None)
    assert tts_async.open_run(harness.run_directory).manifest.job.budget_usd == 0.25

    single = solve_directly(harness, "Three?")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    solve_and_print(
        load_job(harness.job_path),
        build_questions("Three?"),
        SolveConfig("direct"),
        harness.run_directory,
        as_json=True,
    )
    assert json.loads(capsys.readouterr().out)["text"] == single.text
    assert len(harness.server.requests) == 3


def test_failed_question_does_not_affect_others(harness):
    harness.server.script = lambda body: (
        make_error_response(400, "context length")
        if "Long" in get_prompt(body)
        else REPLY_WITHOUT_FINAL_ANSWER
    )
    with pytest.raises(tts_async.Halted, match="context_overflow"):
        solve_directly(harness, ["Long?", "Short?"])
    long, short = solve_directly(harness, ["Long?", "Short?"], partial=True)
    assert (long.text, long.incomplete, short.incomplete, short.calls) == (None, "failed_calls", None, 1)


def test_exhausted_budget_gives_partial_solution(harness):
    harness.server.script = lambda body: REPLY_WITHOUT_FINAL_ANSWER
    harness.write_job(price=PRICE_SETTING)
    options = {"method": "self_refine", "budget_usd": 0.027, "out": harness.directory / "over-budget"}
    partial = solve_directly(harness, "One?", partial=True, **options)
    assert (partial.incomplete, partial.state, partial.calls) == ("budget", 2, 4)
    with pytest.raises(tts_async.Halted, match="Raise --budget"):
        solve_directly(harness, "One?", **options)


def test_job_name_depends_on_settings_but_not_file_contents(harness):
    def get_job_name(questions="One?"):
        return build_solve_inputs(
            load_job(harness.job_path), build_questions(questions), SolveConfig("direct", "mix")
        ).job.name

    name_for_file = get_job_name(harness.directory / "problems.jsonl")
    harness.write_problems(2)
    assert get_job_name(harness.directory / "problems.jsonl") == name_for_file
    names = [get_job_name(), get_job_name()]
    harness.write_job(mix="concentration = 0.5", top='prompts = "."')
    names.append(get_job_name())
    (harness.directory / "answer.txt").write_text("Solve {{question}}")
    assert [names[0] == names[1], len({*names, get_job_name()})] == [True, 3]


def test_default_models_exclude_summarizer(harness):
    harness.job_path.write_text(harness.job_path.read_text().partition("[mixes.mix]")[0])
    assert load_models(harness.job_path).get_generation_models() == ["a", "b"]
    harness.job_path.write_text(harness.job_path.read_text() + '[analysis]\nsummarizer = "a"')
    assert load_models(harness.job_path).get_generation_models() == ["b"]


async def test_job_without_experiments_uses_listed_model(harness):
    harness.edit_job('["a", "b"]', '["a"]')
    remove_experiments(harness)
    harness.server.models = ["listed"]
    job = await bind_job_to_servers(load_models(harness.job_path), [harness.server.url], lambda note: None)
    inputs = build_solve_inputs(job, build_questions("One?"), SolveConfig())
    assert inputs.job.get_generation_models() == ["listed"]


def test_interrupted_vote_ignores_incomplete_state():
    finals = {1: "aab", 2: "cc"}
    votes = [
        Vote(step, slot, 0, final, final, "stop")
        for step in finals
        for slot, final in enumerate(finals[step])
    ]

    def select_from_votes(interrupted):
        return select_answer(votes, 3, lambda state: range(3), interrupted=interrupted)

    assert select_from_votes(True)[1] == (Support("a", 2, 2), Support("b", 1, 1), Support("c", 0, 2))
    assert (select_from_votes(True)[0].final, select_from_votes(False)[0].final) == ("a", "c")


def test_piped_chat_history_is_part_of_the_run_name():
    def hash_questions(system_message):
        messages = [{"role": "system", "content": system_message}, {"role": "user", "content": "One?"}]
        return stable_hash(parse_piped_questions(json.dumps({"messages": messages}).encode()).identity)

    assert hash_questions("Be brief.") == hash_questions("Be brief.") != hash_questions("Be exact.")
