"""The cache of grader results during generation."""

from tts_async.datasets.problem import Problem
from tts_async.pipeline.grading.evaluator import Evaluator
from tts_async.pipeline.grading.process_pool import GraderTask, TaskResult


class RecordingPool:
    """A mock process pool that returns each task's action as its outcome."""

    def __init__(self):
        self.actions = []

    async def submit(self, tasks, on_result):
        for task in tasks:
            self.actions.append(task.action)
            on_result(task, TaskResult(task.action))


async def test_cached_hidden_verdict_is_not_returned_as_public_feedback():
    pool, problem = RecordingPool(), Problem("b", "1", "Add two numbers.")
    evaluator = Evaluator(pool)
    actions = ["is_correct", "run_public_tests"]

    results = [
        await evaluator.run_task(GraderTask("code", action, "a + b", problem)) for action in actions * 2
    ]

    assert [result.outcome for result in results] == actions * 2
    assert pool.actions == actions
