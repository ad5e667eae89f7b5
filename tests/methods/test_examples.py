"""The methods in `examples/`, checked against one shared run on the simulator."""

import asyncio
from itertools import pairwise
from pathlib import Path

import polars as pl
import pytest

from tts_async.commands.show import find_trajectory
from tts_async.config.loader import load_job
from tts_async.pipeline.runner import run_job
from tts_async.session.inputs import read_inputs
from tts_async.store.schemas import TRAJECTORY_COLUMNS

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE_NAMES = ("best_of_n", "confidence_vote", "are_you_sure", "routed_rsa")
EXAMPLE_NAMES += ("tool_refine", "budget_forcing", "reward_best_of_n")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    (directory / "job.toml").write_text(
        f"seeds = 1\ninclude = {[f'{EXAMPLES / name}.toml' for name in EXAMPLE_NAMES]}"
    )
    result = asyncio.run(run_job(read_inputs(load_job(directory / "job.toml")), directory / "run", "grade"))
    assert result.incomplete_error is None
    return result.run


def read_answers(run, method):
    outputs = run.open_table("outputs").read().select("key", "output")
    return run.answers().filter(method=method).collect().join(outputs, on="key", how="left")


def assert_outputs_maximize(answers, column):
    is_maximum = pl.col(column) == pl.col(column).max().over(TRAJECTORY_COLUMNS)
    assert answers.select(pl.col("output") == is_maximum).min().item()


def test_best_of_n_outputs_highest_rated_answer(run):
    rated = read_answers(run, "BestOfN")
    assert rated["score"].n_unique() > 1
    assert_outputs_maximize(rated, "score")
    calls = run.calls().filter(method="BestOfN").group_by("role", "drawn").len().collect()
    assert sorted(calls.rows()) == [("answer", "small", 32), ("verify", "large", 32)]


def test_confidence_vote_outputs_highest_weighted_answer(run):
    votes = read_answers(run, "ConfidenceVote")
    assert votes["score"].is_between(0, 1).all() and votes["score"].n_unique() == 32
    votes = votes.with_columns(weight=pl.col("score").sum().over(*TRAJECTORY_COLUMNS, "canonical"))
    assert_outputs_maximize(votes, "weight")


async def test_are_you_sure_ends_after_repeated_answer(run):
    selector = (
        run.read_plan().filter("ended", method="AreYouSure").select(TRAJECTORY_COLUMNS).row(0, named=True)
    )
    trajectory = await find_trajectory(run.directory, selector, None)
    assert len({answer["final"] for answer in trajectory.answers[-3:]}) == 1
    replies = [message.content for message in trajectory.calls[-1]["messages"] if message.role == "assistant"]
    assert replies == [answer["text"] for answer in trajectory.answers[:-1]]


def test_routed_rsa_uses_cheap_model_when_parents_agree(run):
    rows = read_answers(run, "RoutedRsa").to_dicts()
    finals = {(row["problem"], row["step"], row["slot"]): row["final"] for row in rows}
    routes = {
        (len({finals[row["problem"], row["step"] - 1, slot] for slot in row["parents"]}) == 1, row["drawn"])
        for row in rows
    }
    assert routes == {(True, "small"), (False, "large")}


async def test_tool_refine_returns_program_output_to_model(run):
    trajectory = await find_trajectory(run.directory, {"method": "ToolRefine"}, 2)
    assert [(call["role"], call["finish_reason"]) for call in trajectory.calls] == [
        ("critique", "tool_calls"),
        ("critique", "stop"),
        ("revise", "stop"),
    ]
    assert trajectory.calls[1]["messages"][-1].content == "1\n"


async def test_budget_forcing_extends_thinking_of_previous_state(run):
    calls = (await find_trajectory(run.directory, {"method": "BudgetForcing"}, None)).calls
    assert len(calls) == 4
    for previous, current in pairwise(calls):
        assert current["thinking"].startswith(previous["thinking"].strip() + "\nWait")
        assert "\\boxed" in current["text"]


def test_reward_best_of_n_outputs_highest_reward(run):
    answers = read_answers(run, "RewardBestOfN")
    assert answers["score"].n_unique() > 4
    assert_outputs_maximize(answers, "score")
    rewards = run.calls().filter(role="reward").collect()
    assert sorted(map(float, rewards["text"])) == sorted(answers["score"])
    assert rewards["input_tokens"].min() > 0 == rewards["output_tokens"].max()
