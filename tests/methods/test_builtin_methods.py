"""The built-in methods and mixing policies."""

import asyncio
from collections import Counter

import polars as pl
import pytest
from aiohttp import web

from tests.harness import get_prompt, read_answer_texts
from tts_async import Candidate
from tts_async.methods.sampling import Parallel


def index_answers_by_position(run):
    return {(row["step"], row["slot"]): row for row in run.answers().collect().to_dicts()}


async def test_self_refine_revises_latest_answer_with_critique(harness):
    replies = iter(["A1", "C1", "A2", "C2", "A3"])
    harness.server.script = lambda body: next(replies)
    run = (await harness.run_job()).run

    last_prompt = get_prompt(harness.server.requests[-1])
    assert [text in last_prompt for text in ("A2", "C2", "A1", "C1")] == [True, True, False, False]
    assert run.answers().sort("step").select("text", "parents").collect().rows() == [
        ("A1", []),
        ("A2", [0]),
        ("A3", [0]),
    ]


async def test_reasoning_cache_answers_from_summary_after_resume(harness):
    replies = iter(["A1", "S1", {"content": "A2", "reasoning": "T2"}, "S2", "A3"])
    harness.server.script = lambda body: next(replies)
    harness.write_job(experiment='method = "reasoning_cache"\nstates = 2')
    await harness.run_job()
    harness.write_job(experiment='method = "reasoning_cache"\nstates = 3')
    await harness.run_job()

    summary, answer = map(get_prompt, harness.server.requests)
    assert all(text in summary for text in ("S1", "T2", "A2"))
    assert [text in answer for text in ("S2", "S1", "A2")] == [True, False, False]


async def test_rsa_prompts_contain_distinct_parents_without_thinking(harness):
    harness.server.script = lambda body: {"content": f"<{body['seed']}>", "reasoning": "private"}
    harness.write_job(experiment='method = "rsa"\nstates = 3\npopulation = 6\nparents = 3')
    answers = index_answers_by_position((await harness.run_job()).run)

    prompts = {f"<{body['seed']}>": get_prompt(body) for body in harness.server.requests}
    assert len(prompts) == 18
    assert not any("private" in prompt for prompt in prompts.values())
    for (step, _), answer in answers.items():
        quoted_slots = [
            slot
            for slot in range(6)
            if step > 1 and answers[step - 1, slot]["text"] in prompts[answer["text"]]
        ]
        assert quoted_slots == answer["parents"]
        assert len(quoted_slots) == (3 if step > 1 else 0)
    assert len({tuple(answer["parents"]) for answer in answers.values()}) > 4


async def test_tree_of_thoughts_expands_best_nodes(harness):
    numbers = iter(range(1, 99))

    def script(body):
        if "sure, likely or impossible" not in get_prompt(body):
            return f"node{next(numbers)}."
        return "Not sure at first.\nsure" if "node2." in get_prompt(body) else "impossible"

    harness.server.script = script
    harness.write_job(experiment='method = "tree_of_thoughts"\nstates = 2\npopulation = 3')
    answers = index_answers_by_position((await harness.run_job()).run)

    best_node = next(answer for answer in answers.values() if answer["text"] == "node2.")
    assert best_node["score"] == 40
    assert [answers[2, slot]["parents"] for slot in range(3)] == [[best_node["slot"]]] * 3
    assert len(harness.server.requests) == 18


@pytest.mark.parametrize(
    ("finals", "slots"), [(["1", "2", "1"], [0, 2]), ([None, None, "2"], [2]), ([None, None], [0, 1])]
)
def test_majority_vote_ignores_missing_final_answers(finals, slots):
    state = [Candidate(slot, final, None) for slot, final in enumerate(finals)]
    assert [answer.slot for answer in Parallel().output(state)] == slots


async def test_braces_and_latex_are_not_interpolated(harness):
    text = r"\frac{{a}}{b} {{question}} {answer} {% x %} $1 \g<0> %s"
    harness.write_problems(1, question=text)
    harness.server.script = lambda body: text
    await harness.run_job()
    assert get_prompt(harness.server.requests[-1]).count(text) == 3


async def test_reply_truncated_in_thinking_is_empty_sample(harness):
    truncated_choice = {"message": {"content": None, "reasoning": "hm"}, "finish_reason": "length"}
    harness.server.script = lambda body: web.json_response({"choices": [truncated_choice]})
    run = (await harness.run_job()).run
    assert run.answers().select("text", "finish_reason").collect().rows() == [("", "length")] * 3
    assert not any("None" in get_prompt(body) for body in harness.server.requests)


async def test_draws_and_parents_do_not_depend_on_arrival_order(harness):
    harness.write_job(
        models='["mix"]', seeds=2, experiment='method = "rsa"\nstates = 3\npopulation = 5\nparents = 2'
    )
    first = await harness.run_job()
    harness.server.script = lambda body: asyncio.sleep(body["seed"] % 7 / 500)
    harness.write_job(concurrency=3)
    second = await harness.run_job(out=harness.directory / "other")
    assert read_answer_texts(first.run) == read_answer_texts(second.run)
    assert set(first.run.calls().collect()["drawn"]) == {"a", "b"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "share"), [("", 0.5), ("weights = [1, 4]", 0.2), ("concentration = 0.6", 0.8)]
)
async def test_mix_draws_models_in_configured_shares(harness, mix, share):
    harness.write_job(models='["mix"]', mix=mix, experiment='method = "parallel"\npopulation = 500')
    await harness.run_job()
    drawn = Counter(body["model"] for body in harness.server.requests)
    assert drawn["model-a"] / 500 == pytest.approx(share, abs=0.06)
    assert len({body["seed"] for body in harness.server.requests}) == 500


async def test_annealing_applies_to_all_calls_and_ends_on_primary(harness):
    harness.write_job(models='["mix"]', mix="anneal = [0.0, 1.0]", seeds=60)
    calls = (await harness.run_job()).run.calls().collect()
    shares = calls.group_by("step").agg((pl.col("drawn") == "a").mean()).sort("step")["drawn"].to_list()
    assert shares == [pytest.approx(0.5, abs=0.15), pytest.approx(0.75, abs=0.12), 1.0]
    assert "b" in calls.filter(role="critique")["drawn"]


async def test_escape_mixes_only_while_stalled(harness):
    harness.write_job(
        models='["mix"]', mix='policy = "escape"', seeds=8, experiment='method = "self_refine"\nstates = 6'
    )
    harness.write_problems(2)
    harness.server.script = lambda body: (
        f"\\boxed{{{7 if 'Question 0' in get_prompt(body) else body['seed']}}}"
    )
    secondary_calls = (await harness.run_job()).run.calls().filter(drawn="b").collect()
    assert set(secondary_calls["problem"]) == {"p0"}
    assert set(secondary_calls["step"]) == {3, 4, 5}
