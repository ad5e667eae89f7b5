"""The methods of a custom grader that run outside the process pool, and the agreement of stages."""

import json

import pytest

from tests.harness import get_prompt
from tts_async.errors import InputError
from tts_async.pipeline.grading import process_pool

JUDGE = """
import time
from tts_async import Judge

class Rubric(Judge):
    def can_grade(self, problem):
        time.sleep(60 * (problem.id == "slow"))
        return True

    def values(self, question, problem):
        return super().values(question, problem) | {"rubric": problem.columns["rubric"]}
"""


@pytest.mark.slow
async def test_custom_judge_fills_placeholder_under_time_limit(harness, monkeypatch):
    monkeypatch.setattr(process_pool, "WALL_SECONDS", 1)
    (harness.directory / "judge.py").write_text(JUDGE)
    (harness.directory / "prompts").mkdir()
    (harness.directory / "prompts/judge_answer.txt").write_text("Judge {{answer}} by {{rubric}}")
    harness.write_job(experiment='method = "direct"')
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\ngrader = "judge.py:Rubric"\njudge = "b"')
    harness.job_path.write_text(f'prompts = "prompts"\n{harness.job_path.read_text()}')
    harness.server.script = lambda body: (
        r"\boxed{2}" if "Judge" not in get_prompt(body) else f"VERDICT: {get_prompt(body).split()[-1]}"
    )

    async def grade_with_rubric(*ids, rubric):
        rows = ({"id": name, "question": f"{name}?", "answer": "1", "rubric": rubric} for name in ids)
        (harness.directory / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return dict(
            (await harness.run_job("grade")).run.answers().select("problem", "outcome").collect().rows()
        )

    assert await grade_with_rubric("fast", rubric="INCORRECT") == {"fast": "wrong"}
    assert await grade_with_rubric("fast", "slow", rubric="CORRECT") == {"fast": "correct", "slow": "timeout"}


@pytest.mark.parametrize(
    "settings",
    [
        {"models": '["mix"]', "mix": 'policy = "escape"'},
        {"experiment": 'method = "self_refine"\nstates = 3\nstop = "agreement"'},
    ],
)
async def test_extractor_is_refused_if_generation_reads_final_answers(harness, settings):
    harness.write_job(**settings)
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\nextractor = "b"')
    with pytest.raises(InputError, match="Remove extractor"):
        await harness.run_job()
    assert harness.server.requests == []


@pytest.mark.slow
async def test_rubric_judge_gives_scores_and_feedback(harness):
    (harness.directory / "judge.py").write_text("""
from tts_async import Judge, Score
class Points(Judge):
    def verdict(self, reply, finish_reason):
        return Score(0, False, "Off topic.") if reply == "none" else float(reply.split()[0])
""")
    rows = ({"id": name, "question": f"{name}?", "answer": "1"} for name in ("exact", "essay", "poem"))
    (harness.directory / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    harness.write_job(experiment='method = "direct"')
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\ngrader = "judge.py:Points"\njudge = "b"')
    replies = {
        "exact": (r"\boxed{1}", "10 points"),
        "essay": ("Prose", "6.5 points"),
        "poem": ("Verse", "none"),
    }
    harness.server.script = lambda body: next(
        pair[body["model"] == "model-b"] for name, pair in replies.items() if f"{name}?" in get_prompt(body)
    )
    answers = (await harness.run_job("grade")).run.answers().sort("problem").collect()
    assert answers.select("outcome", "grade_score", "feedback").rows() == [
        ("scored", 6.5, "6.5 points"),
        ("scored", 10, "10 points"),
        ("wrong", 0, "Off topic."),
    ]
