import joblib

from tts_async.pipeline.grading.process_pool import PLACEHOLDER_PROBLEM, GraderTask, open_pool, run_tasks

GRADER = """
import os, time
from tts_async import Score

def grade(final, problem):
    time.sleep(0.25 if final == "0" else 0)
    return Score(int(final), feedback=str(os.getpid()))
"""


async def test_idle_worker_takes_half_of_a_slow_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    (tmp_path / "slow.py").write_text(GRADER)
    grader = f"{tmp_path}/slow.py:grade"
    tasks = [GraderTask(grader, "is_correct", str(index), PLACEHOLDER_PROBLEM) for index in range(4)]
    async with open_pool() as pool:
        scores = [result.score for result in await run_tasks(pool, tasks)]
    assert [score.value for score in scores] == [0, 1, 2, 3]
    assert [score.feedback == scores[0].feedback for score in scores] == [True, True, True, False]
