"""Forks and planted answers, from the job file to the stored rows."""

import asyncio
import json

import polars as pl
import pytest

from tests.harness import PRICE_SETTING, get_prompt, make_error_response, read_answer_texts
from tts_async.commands.drop import DropSelection, find_groups
from tts_async.commands.export import export_run
from tts_async.commands.merge import merge_runs
from tts_async.commands.show import find_trajectory
from tts_async.config.loader import load_job
from tts_async.config.shard import Shard
from tts_async.errors import InputError
from tts_async.pipeline.importing.stage import import_trajectories
from tts_async.pipeline.runner import run_job
from tts_async.session.inputs import read_inputs

SOURCE = 'method = "self_refine"\nstates = 3'


def write_fork(harness, where="all", source=SOURCE, arm='method = "self_refine"', models='["b"]', states=5):
    fork = f'fork = {{ source = "p/a", state = 3, where = "{where}" }}'
    table = f'name = "rescue"\nbenchmarks = ["p"]\nmodels = {models}\n{arm}\nstates = {states}\n{fork}'
    harness.write_job(experiment=f"{source}\n[[experiments]]\n{table}")


def read_fork_answers(run):
    return run.answers().filter(pl.col("variant").str.contains("fork=")).collect()


def answer_by_problem(body):
    """Model a is stuck on problem 0, correct on problem 1 and never repeats on problem 2."""
    if body["model"] == "model-b" or "Question 1?" in get_prompt(body):
        return r"\boxed{1}"
    return r"\boxed{7}" if "Question 0?" in get_prompt(body) else rf"\boxed{{{body['seed']}}}"


async def test_arms_continue_one_prefix_and_a_resume_repeats_nothing(harness):
    write_fork(harness)
    result = await harness.run_job()

    assert result.incomplete_error is None
    assert len(harness.server.requests) == 5 + 2 * 4  # The prefix, the arm and the added control arm.
    assert sorted(read_fork_answers(result.run).select("model", "step").rows()) == [
        (model, step) for model in "ab" for step in (4, 5)
    ]
    parent_text = result.run.answers().filter(step=3).collect()["text"].item()
    assert sum(parent_text in get_prompt(body) for body in harness.server.requests) == 4
    details = await find_trajectory(harness.run_directory, {"model": "b"}, None)
    assert parent_text in details.calls[0]["messages"][0].content
    dropped = find_groups(harness.run_directory, DropSelection(experiments=["self_refine/a"]))
    assert dropped.height == 3

    write_fork(harness, states=6)
    await harness.run_job()
    assert len(harness.server.requests) == 2 * 2


@pytest.mark.slow
@pytest.mark.parametrize(("where", "expected"), [("stuck", {"p0"}), ("stalled", {"p0", "p1"})])
async def test_where_selects_trajectories(harness, where, expected):
    harness.write_problems(3)
    harness.server.script = answer_by_problem
    write_fork(harness, where)
    result = await harness.run_job()

    assert result.incomplete_error is None
    assert set(read_fork_answers(result.run)["problem"]) == expected
    await harness.run_job()
    assert not harness.server.requests


async def test_merged_shards_keep_their_forks_and_their_selection(harness):
    harness.write_problems(3)
    harness.server.script = answer_by_problem
    write_fork(harness, "stalled")
    shards = [harness.directory / f"shard{number}" for number in (1, 2)]
    for number, directory in enumerate(shards, 1):
        inputs = read_inputs(load_job(harness.job_path), shard=Shard(number=number, total=2))
        await run_job(inputs, directory, "generate")
    merge_runs(shards, harness.run_directory)

    result = await harness.run_job()
    assert not harness.server.requests
    assert read_fork_answers(result.run).height == 2 * 2 * 2


async def test_a_budget_admits_problems_with_their_forks(harness):
    harness.write_problems(6)
    harness.write_job(top="budget_usd = 0.25", price=PRICE_SETTING)
    write_fork(harness)
    result = await harness.run_job()

    assert result.budget_exhausted
    assert result.run.calls().collect()["cost"].sum() <= 0.25
    answer_counts = result.run.answers().collect().group_by("problem").len()["len"].to_list()
    assert answer_counts.count(3 + 2 * 2) >= max(2, len(answer_counts) - 1)


def import_chains(harness, name="old", stuck_answer=7):
    """Import seed 42 of three problems: p0 is stuck, p1 is correct, and p2 ends after one state."""
    finals = {"p0": [stuck_answer] * 4, "p1": [1] * 4, "p2": [5]}
    rows = (
        {
            "problem": problem,
            "model": "theirs",
            "seed": 42,
            "gold": "1",
            "step": step,
            "text": rf"Old {step} \boxed{{{final}}}",
        }
        for problem, chain in finals.items()
        for step, final in enumerate(chain, 1)
    )
    (path := harness.directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    import_trajectories(path, harness.directory / name)
    harness.write_problems(3)
    write_fork(harness, "stuck", source=f'method = "stored"\nstates = 3\noptions = {{ run = "{name}" }}')


@pytest.mark.slow
async def test_imported_chains_are_forked_without_a_call_for_their_prefix(harness):
    import_chains(harness)
    harness.server.script = answer_by_problem
    result = await harness.run_job()

    assert result.incomplete_error is None
    assert len(harness.server.requests) == 2 * 4  # The arm and the added control, on p0 only.
    assert sum(r"Old 3 \boxed{7}" in get_prompt(body) for body in harness.server.requests) == 4
    assert result.run.answers().filter(method="stored").collect().height == 3 + 3 + 1

    import_chains(harness, "moved")
    await harness.run_job()
    assert not harness.server.requests
    import_chains(harness, "edited", stuck_answer=8)
    with pytest.raises(InputError, match="problem 'p0' differ"):
        await harness.run_job()


@pytest.mark.slow
async def test_a_fork_of_imported_chains_is_reported(harness):
    import_chains(harness)
    harness.server.script = answer_by_problem
    run = (await harness.run_job("report")).run

    rates = run.metrics().filter(metric="recovery_rate")
    assert dict(rates.select("model", "value").rows()) == {"a": 0, "b": 1}
    assert run.result("claims").filter(claim="fork_recovery")["other_model"].item() == "a"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("states = 3", "states = 3\nseeds = 2", "has 1 trajectories with text for problem 'p0'"),
        ('run = "old"', 'run = "old", experiment = "rsa"', "must name one of: imported/imported/theirs"),
        ('run = "old"', 'run = "missing"', "not a run directory"),
        ('run = "old"', 'path = "old"', "needs a run directory"),
        ('models = ["a"]', 'models = ["a", "b"]', "Name the one that wrote them"),
    ],
)
def test_invalid_stored_experiments_are_refused(harness, old, new, message):
    import_chains(harness)
    harness.edit_job(old, new)
    with pytest.raises(InputError, match=message):
        read_inputs(load_job(harness.job_path))


def test_stored_answers_to_other_problems_with_the_same_ids_are_refused(harness):
    import_chains(harness)
    harness.write_problems(3, gold="2")
    with pytest.raises(InputError, match=r"3 problems, such as 'p.', have another question and gold"):
        read_inputs(load_job(harness.job_path))


@pytest.mark.slow
async def test_export_gives_each_arm_its_last_answer_and_its_own_calls(harness):
    harness.write_problems(3)
    harness.server.script = answer_by_problem
    write_fork(harness, "stuck")
    await harness.run_job("grade")
    path = harness.directory / "export.parquet"

    result = await export_run(harness.run_directory, path, {"model": "b"})
    assert pl.read_parquet(path).select("problem", "step", "correct").rows() == [("p0", 5, True)]
    assert result.skipped_count == 0  # A trajectory that `where` does not select is not missing.
    await export_run(harness.run_directory, path, {"model": "b"}, calls=True)
    calls = pl.read_parquet(path)
    assert calls["step"].to_list() == [4, 4, 5, 5]
    assert r"\boxed{7}" in calls["messages"][0][0]["content"]


@pytest.mark.slow
async def test_a_score_is_stuck_if_it_does_not_improve(harness):
    harness.write_problems(2)
    (harness.directory / "grade.py").write_text("def score(answer, problem):\n    return float(answer)\n")

    def script(body):
        value = len(harness.server.requests)
        return rf"\boxed{{{-value if 'Question 0?' in get_prompt(body) else value}}}"

    harness.server.script = script
    write_fork(harness, "stuck")
    harness.edit_job('path = "problems.jsonl"', 'path = "problems.jsonl"\ngrader = "grade.py:score"')
    result = await harness.run_job("analyze")

    assert set(read_fork_answers(result.run)["problem"]) == {"p0"}
    assert result.run.metrics().filter(metric="recovery_rate")["value"].to_list() == [0, 0]


async def test_a_fork_starts_before_its_source_finishes(harness):
    async def script(body):
        while len(harness.server.requests) > 5 and body["model"] == "model-a":
            if any(request["model"] == "model-b" for request in harness.server.requests):
                break
            await asyncio.sleep(0.01)

    harness.server.script = script
    write_fork(harness, source='method = "self_refine"\nstates = 5')
    async with asyncio.timeout(30):
        await harness.run_job()

    assert len(harness.server.requests) == 9 + 4  # The source's own later states are the control.


async def test_an_interrupted_population_fork_resumes_to_the_same_answers(harness):
    method = 'method = "rsa"\npopulation = 3\nparents = 2'
    write_fork(harness, source=f"{method}\nstates = 3", arm=method)
    expected = read_answer_texts((await harness.run_job(out=harness.directory / "whole")).run)
    for limit in (4, 9):
        harness.server.script = lambda _, limit=limit: (
            make_error_response(401, "bad key") if len(harness.server.requests) > limit else None
        )
        assert (await harness.run_job()).incomplete_error
    harness.server.script = lambda _: None

    run = (await harness.run_job()).run
    assert read_answer_texts(run) == expected
    assert run.calls().collect().height == 9 + 2 * 6


async def test_a_source_that_ends_early_is_not_forked(harness):
    harness.server.script = lambda _: r"\boxed{1}"
    write_fork(harness, source='method = "self_refine"\nstates = 8\nstop = "agreement"', states=8)
    harness.edit_job("state = 3", "state = 6")
    result = await harness.run_job()

    assert result.incomplete_error is None
    assert len(harness.server.requests) == 7


@pytest.mark.slow
async def test_an_initial_answer_replaces_the_first_call(harness):
    row = {"id": "p0", "question": "Question?", "answer": "1", "planted": r"It is \boxed{9}."}
    path = harness.directory / "problems.jsonl"
    path.write_text(json.dumps(row))
    harness.server.script = lambda _: r"\boxed{1}"
    harness.write_job(experiment=f'{SOURCE}\ninitial_answer = "planted"')
    run = (await harness.run_job("report")).run

    assert len(harness.server.requests) == 4
    assert row["planted"] in get_prompt(harness.server.requests[0])
    assert run.metrics().filter(metric="recovery_rate")["value"].to_list() == [1]
    assert run.result("claims").is_empty()
    for text, message in (("Edited", "column planted"), ("", "has no text")):
        path.write_text(json.dumps(row | {"planted": text}))
        with pytest.raises(InputError, match=message):
            await harness.run_job()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"p/a"', '"p/b"', "matches 0 experiments"),
        ("state = 3", "state = 4", "has 3 states"),
        ("states = 5", "states = 3", "Set it above 3"),
        ("state = 3", "state = 2", "reads 3 states"),
    ],
)
def test_invalid_forks_are_refused(harness, old, new, message):
    write_fork(harness, "stuck")
    harness.edit_job(old, new)
    with pytest.raises(InputError, match=message):
        load_job(harness.job_path)


@pytest.mark.slow
async def test_the_report_answers_what_frees_a_stuck_trajectory(harness):
    harness.write_problems(12, question="Question 0? {}")
    path = harness.directory / "problems.jsonl"
    rows = [
        json.loads(line) | {"answer": str(100 + index)}
        for index, line in enumerate(path.read_text().split("\n"))
    ]
    path.write_text("\n".join(map(json.dumps, rows)))

    def script(body):
        index = int(get_prompt(body).split("Question 0? ")[1].split()[0])
        return rf"\boxed{{{100 + index if body['model'] == 'model-b' else 7}}}"

    harness.server.script = script
    baseline = '[[experiments]]\nbenchmarks = ["p"]\nmodels = ["a"]\nmethod = "parallel"\npopulation = 4'
    write_fork(harness, "stuck", source=f"{SOURCE}\n{baseline}")
    harness.edit_job('"p/a"', '"self_refine/a"')
    result = await harness.run_job("report")

    claims = result.run.result("claims")
    fork_claims = claims.filter(pl.col("claim").str.starts_with("fork_"))
    assert dict(fork_claims.select("claim", "verdict").rows()) == dict.fromkeys(
        ("fork_recovery", "fork_beyond_guessing", "fork_beyond_restart"), "higher"
    )
    assert claims.filter(claim="stuck_rate")["experiments"].item() == 1
    assert "What frees a stuck trajectory?" in result.report_path.read_text()
