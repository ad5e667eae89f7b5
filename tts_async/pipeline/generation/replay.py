"""The exact messages of stored calls. Format 1 did not store them, so they are rebuilt by a replay."""

import polars as pl

from tts_async.config.job import Experiment
from tts_async.config.prompts import Prompts
from tts_async.datasets.problem import Problem
from tts_async.messages import Message
from tts_async.methods.method import Reply
from tts_async.models.client.call import Request
from tts_async.models.types import RequestAborted
from tts_async.pipeline.generation.backlog import build_replies
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.pipeline.generation.trajectory import NullBackend, Trajectory
from tts_async.pipeline.grading.final_answer_extractor import open_extractor
from tts_async.session.trust import is_trusted, read_trusted_files
from tts_async.store import message_packing
from tts_async.store.run import Run
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.utils.tasks import open_task_group


async def load_messages(
    run: Run, calls: pl.DataFrame, *, allow_custom_code: bool = True
) -> list[list[Message] | None]:
    """Return the messages of each row of `calls`, verified by checksum, or None if they are unavailable.

    `calls` must have all columns and, for a replay, all calls of the trajectory. A replay runs a custom
    method only if `allow_custom_code` is true and the user trusts its file.
    """
    messages_by_key = dict(zip(calls["key"], message_packing.unpack_messages(run, calls), strict=True))
    legacy_calls = calls.filter(
        pl.col("messages").is_null(), pl.col("prompt_crc").is_not_null(), stage="generate"
    )
    if legacy_calls.height:
        trusted_files = read_trusted_files(run.directory) if allow_custom_code else set()
        experiments = {experiment.label: experiment for experiment in run.manifest.job.experiments}
        problems = run.read_problems()
        for (*label, problem_id, seed), rows in legacy_calls.group_by(TRAJECTORY_COLUMNS):
            experiment = experiments.get(tuple(label))
            if experiment and is_trusted(experiment.method, trusted_files):
                backend = _ReplayBackend(calls.join(rows, on=TRAJECTORY_COLUMNS, how="semi"), messages_by_key)
                await backend.run_trajectory(
                    run, experiment, problems[experiment.benchmark, problem_id], seed
                )
    return [messages_by_key[key] for key in calls["key"]]


class _ReplayBackend(NullBackend):
    """A backend that answers each request with its stored reply, and adds its messages to a mapping."""

    def __init__(self, calls: pl.DataFrame, messages_by_key: dict[int, list[Message] | None]) -> None:
        self._messages_by_key = messages_by_key
        replies = build_replies(calls)
        self._replies_by_prompt: dict[tuple[object, ...], list[Reply]] = {}
        for key, *prompt_id in calls.sort("call").select("key", "step", "slot", "prompt_crc").rows():
            self._replies_by_prompt.setdefault(tuple(prompt_id), []).append(replies[key])

    async def run_trajectory(self, run: Run, experiment: Experiment, problem: Problem, seed: int) -> None:
        # The stored reply names its model, so no mixing policy has to run.
        job = run.manifest.job.model_copy(update={"mixes": {}})
        prepared = PreparedExperiment(job, experiment, Prompts(run.manifest.prompts))
        async with open_extractor(on_failure=None) as extractor, open_task_group() as tasks:
            Trajectory(prepared, problem, seed, self, extractor, states=experiment.states).start(tasks)

    async def send_request(self, request: Request) -> Reply:
        messages = list(request.messages())
        replies = self._replies_by_prompt.get(
            (request.position["step"], request.position["slot"], message_packing.compute_checksum(messages))
        )
        if not replies:
            raise RequestAborted
        reply = replies.pop(0)
        self._messages_by_key[reply.call_key or 0] = messages
        return reply
