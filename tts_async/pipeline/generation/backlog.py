"""Finds unfinished trajectories without reading any text, and loads the stored rows that they resume from."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
import polars as pl

from tts_async import plugins
from tts_async.config.job import STALL_STATES
from tts_async.datasets.problem import Problem
from tts_async.messages import Message, ToolCall, is_non_answer
from tts_async.methods.method import Reply
from tts_async.pipeline.generation.chat import Chat
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.pipeline.generation.recorded_turn import RecordedCall, RecordedTurn
from tts_async.pipeline.generation.trajectory import RecordedAnswer, RecordedTrajectory
from tts_async.store import message_packing
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, TRAJECTORY_COLUMNS
from tts_async.utils.hashing import compute_answer_key, compute_trajectory_key

_REPLY_COLUMNS = [
    "text",
    "thinking",
    "finish_reason",
    "drawn",
    "key",
    "logprobs",
    "tool_calls",
    "reasoning_details",
]


@dataclass(slots=True)
class PendingTrajectory:
    """A trajectory with `missing_count` missing answers, and the keys of the rows that it resumes from."""

    prepared: PreparedExperiment
    problem: Problem
    seed: int
    state_count: int
    missing_count: int
    first_incomplete_step: int = 1
    answer_keys: Sequence[int] = ()
    call_keys: Sequence[int] = ()
    step_keys: Sequence[int] = ()
    # For a fork that reads its prefix: the key of its source, and of the source's answers that it reads.
    source_key: int | None = None
    prefix_keys: Sequence[int] = ()
    missing_prefix_count: int = 0  # The answers that its source has yet to generate.

    @property
    def stored_row_count(self) -> int:
        return len(self.answer_keys) + len(self.call_keys) + len(self.step_keys) + len(self.prefix_keys)


class Backlog:
    """The unfinished `trajectories` of a plan, in plan order, and its stored and missing answer counts."""

    def __init__(
        self,
        run: Run,
        plan: pl.DataFrame,
        experiments: Sequence[PreparedExperiment],
        problems: Mapping[tuple[str, str], Problem],
    ) -> None:
        self._run = run
        self._tables = {name: run.open_table(name) for name in ("answers", "calls", "steps")}
        # In all these frames, the column `index` is the row number of a trajectory in `plan`.
        answers = run.read_planned_rows("answers", plan)
        stored_counts = answers.group_by("index").len("stored")
        pending = (
            plan.with_row_index()
            .join(stored_counts, on="index", how="left", maintain_order="left")
            .with_columns(missing=pl.col("answers") - pl.col("stored").fill_null(0))
            .filter(pl.col("missing") > 0)
        )
        self.stored_count = answers.height
        self.missing_count = int(pending["missing"].cast(pl.Int64).sum())
        self.trajectories: list[PendingTrajectory] = []
        if pending.is_empty():
            return
        by_label: dict[tuple[str, ...], PreparedExperiment] = {
            prepared.label: prepared for prepared in experiments
        }
        rows = (
            self._add_resume_keys(plan, pending, answers, experiments)
            .sort("index")
            .select(
                *TRAJECTORY_COLUMNS,
                "states",
                "missing",
                "first_incomplete",
                "answers_keys",
                "calls_keys",
                "steps_keys",
            )
        )
        for (
            *label,
            problem_id,
            seed,
            states,
            missing,
            first_step,
            answer_keys,
            call_keys,
            step_keys,
        ) in rows.iter_rows():
            self.trajectories.append(
                PendingTrajectory(
                    by_label[tuple(label)],
                    problems[label[0], problem_id],
                    seed,
                    state_count=states,
                    missing_count=missing,
                    first_incomplete_step=first_step,
                    answer_keys=answer_keys or (),
                    call_keys=call_keys or (),
                    step_keys=step_keys or (),
                )
            )
        if plan["fork_step"].is_not_null().any():
            self._link_forks(plan, answers)

    def _add_resume_keys(
        self,
        plan: pl.DataFrame,
        pending: pl.DataFrame,
        answers: pl.DataFrame,
        experiments: Sequence[PreparedExperiment],
    ) -> pl.DataFrame:
        """Return the `pending` rows of `plan` with the columns that say where each trajectory resumes.

        `first_incomplete` is its first step with a missing answer. `answers_keys`, `calls_keys` and
        `steps_keys` list the stored rows that it needs from each table. `answers` are all stored answers.
        """
        answers = answers.join(pending, on="index", how="semi")
        # A mixing policy and a stopping rule read all earlier states. A method reads only the previous one.
        history_labels = {
            prepared.label
            for prepared in experiments
            if prepared.mixer.reads_ancestors or prepared.experiment.stop
        }
        needs_history = [label in history_labels for label in pending.select(EXPERIMENT_COLUMNS).rows()]
        pending = (
            pending.with_columns(needs_history=pl.Series(needs_history))
            .join(_count_complete_states(answers, pending), on="index", how="left")
            .with_columns(first_incomplete=pl.sum_horizontal("complete_count", "fork_step") + 1)
        )
        is_needed = pl.col("needs_history") | (pl.col("step") >= pl.col("first_incomplete") - 1)
        resume_points = pending.select("index", "first_incomplete", "needs_history")
        needed_rows = {"answers": answers.join(resume_points, on="index").filter(is_needed)}
        for table in ("calls", "steps"):  # Only those of unfinished answers are needed.
            rows = self._run.read_planned_rows(table, plan).join(pending, on="index", how="semi")
            needed_rows[table] = rows.join(answers, on=["index", "step", "slot"], how="anti")
        for table, rows in needed_rows.items():
            keys = rows.group_by("index").agg(pl.col("key").alias(f"{table}_keys"))
            pending = pending.join(keys, on="index", how="left")
        return pending

    def _link_forks(self, plan: pl.DataFrame, answers: pl.DataFrame) -> None:
        """Set the prefix of each pending fork that reads it. `answers` are the stored answers of `plan`."""
        sources = plan.with_row_index().filter(pl.col("fork_step").is_null())
        sources = sources.join(answers.group_by("index").agg("step"), on="index", how="left")
        sizes = sources.select(*TRAJECTORY_COLUMNS, "states", "step")
        rows_by_position = sizes.rows_by_key(TRAJECTORY_COLUMNS, unique=True)
        for pending in self.trajectories:
            prepared, experiment = pending.prepared, pending.prepared.experiment
            if not (experiment.fork and experiment.source):
                continue
            # A policy reads all ancestors, and a score is stalled relative to the best one so far.
            reads_history = prepared.mixer.reads_ancestors
            if pending.first_incomplete_step > experiment.fork_step + 1 and not reads_history:
                continue
            first_step = experiment.fork_step
            if experiment.fork.where != "all":
                reads_history |= plugins.is_custom(prepared.grader_name)
                first_step -= STALL_STATES - 1
            position = (*experiment.source, pending.problem.id, pending.seed)
            state_count, stored_steps = rows_by_position[position]
            last_step = min(state_count, experiment.fork_step)
            pending.source_key = source_key = compute_trajectory_key(*position)
            pending.missing_prefix_count = last_step * experiment.population - sum(
                step <= last_step for step in stored_steps or ()
            )
            pending.prefix_keys = [
                compute_answer_key(source_key, step, slot)
                for step in range(1 if reads_history else first_step, experiment.fork_step + 1)
                for slot in range(experiment.population)
            ]

    def load_recorded(self, batch: Sequence[PendingTrajectory]) -> list[RecordedTrajectory]:
        """Return the stored answers, calls and steps that each trajectory of `batch` resumes from."""
        keys_by_trajectory = [[*pending.prefix_keys, *pending.answer_keys] for pending in batch]
        tables = self._tables
        if any(pending.prefix_keys for pending in batch):  # A prefix may be newer than the snapshots.
            tables = tables | {name: self._run.open_table(name) for name in ("answers", "calls")}
        answer_rows = tables["answers"].fetch_rows(list({key for keys in keys_by_trajectory for key in keys}))
        answer_call_keys = answer_rows["call_key"].drop_nulls().to_list()
        unfinished_call_keys = [key for pending in batch for key in pending.call_keys]
        call_rows = tables["calls"].fetch_rows(
            [*answer_call_keys, *unfinished_call_keys],
            [*_REPLY_COLUMNS, "step", "slot", "call", "prompt_crc", "settings"],
        )
        replies = build_replies(call_rows)
        step_keys = [key for pending in batch for key in pending.step_keys]
        step_rows = self._tables["steps"].fetch_rows(step_keys, ["key", "step", "slot", "result"])
        needs_chats = any(pending.prepared.keeps_chats for pending in batch)
        chats = load_chats(self._run, answer_call_keys) if needs_chats else {}
        answers = {}  # By key: the step and slot of each answer, and the answer.
        for row in answer_rows.iter_rows(named=True):
            reply = _build_answer_reply(row, replies.get(row["call_key"]) or Reply(""))
            answer = RecordedAnswer(row["key"], reply, row["parents"], chats.get(row["call_key"]))
            answers[row["key"]] = (row["step"], row["slot"]), answer
        turns_by_trajectory = _group_by_turn(batch, call_rows, replies, step_rows)
        trajectories = []
        for pending, keys, turns in zip(batch, keys_by_trajectory, turns_by_trajectory, strict=True):
            # A prefix lacks its last answers if the source ended early.
            answers_by_position = dict(answers[key] for key in keys if key in answers)
            trajectories.append(RecordedTrajectory(pending.first_incomplete_step, answers_by_position, turns))
        return trajectories


def _build_answer_reply(row: Mapping[str, Any], call_reply: Reply) -> Reply:
    """Return the `Reply` of a `row` of `answers`, with the thinking and logprobs of its `call_reply`."""
    return Reply(
        text=call_reply.text if call_reply.text == row["text"] else row["text"],  # Share one copy.
        thinking=call_reply.thinking or row["thinking"] or "",  # An imported answer has no call.
        finish_reason=row["finish_reason"],
        drawn=row["drawn"],
        call_key=row["call_key"],
        score=row["score"],
        notes=orjson.loads(row["notes"] or "{}"),
        logprobs=call_reply.logprobs,
    )


def _group_by_turn(
    batch: Sequence[PendingTrajectory], calls: pl.DataFrame, replies: Mapping[int, Reply], steps: pl.DataFrame
) -> list[dict[tuple[int, int], RecordedTurn]]:
    """Return, for each trajectory of `batch`, the rows of its unfinished answers by step and slot."""
    turns: list[dict[tuple[int, int], RecordedTurn]] = [defaultdict(RecordedTurn) for _ in batch]
    turns_by_key = {key: turns[index] for index, pending in enumerate(batch) for key in pending.call_keys}
    rows = calls.sort("call", "key").select("key", "step", "slot", "call", "prompt_crc", "settings")
    for key, step, slot, call_index, checksum, settings_json in rows.iter_rows():
        if key in turns_by_key:
            settings = orjson.loads(settings_json or "{}")
            settings.pop("adapted", None)  # Added by the provider adapter, not by the method.
            turn = turns_by_key[key][step, slot]
            turn.calls[key] = RecordedCall(replies[key], checksum, settings, call_index)
            # Older releases stored a tool call as a reply, without its arguments.
            if is_non_answer(replies[key].finish_reason) and not replies[key].tool_calls:
                turn.claimed_keys.add(key)
    turns_by_key = {key: turns[index] for index, pending in enumerate(batch) for key in pending.step_keys}
    for key, step, slot, result in steps.select("key", "step", "slot", "result").iter_rows():
        turns_by_key[key][step, slot].steps[key] = result
    return turns


def build_replies(calls: pl.DataFrame) -> dict[int, Reply]:
    """Return the `Reply` of each row of `calls`, by call key."""
    rows = calls.select(_REPLY_COLUMNS).iter_rows()
    return {
        key: Reply(
            text,
            thinking or "",
            finish,
            drawn,
            key,
            logprobs=logprobs and array("f", logprobs),
            tool_calls=tuple(map(ToolCall.from_dict, orjson.loads(tool_calls))) if tool_calls else (),
            reasoning_details=details,
        )
        for text, thinking, finish, drawn, key, logprobs, tool_calls, details in rows
    }


def load_chats(run: Run, call_keys: Sequence[int]) -> dict[int, Chat]:
    """Return the chat of each call in `call_keys` whose messages are stored.

    The system prompt and `prompt_suffix` are removed, because another model may continue the chat.
    """
    calls = run.open_table("calls").fetch_rows(
        call_keys, ["key", "benchmark", "problem", "drawn", "messages", "prompt_crc", "settings"]
    )
    chats = {}
    rows = calls.select("key", "drawn", "settings").rows()
    for (key, drawn, settings_json), sent in zip(
        rows, message_packing.unpack_messages(run, calls), strict=True
    ):
        if not sent:
            continue
        messages = [message for message in sent if message.role != "system"]
        if messages[-1].role == "assistant":  # A prefill, which the reply includes.
            messages.pop()
        default_suffix = run.manifest.job.models[drawn].prompt_suffix
        suffix = orjson.loads(settings_json or "{}").get("prompt_suffix", default_suffix)
        prompt_index = max(index for index, message in enumerate(messages) if message.role == "user")
        messages[prompt_index] = Message("user", messages[prompt_index].content.removesuffix(suffix or ""))
        chats[key] = Chat(messages.copy)
    return chats


def _count_complete_states(answers: pl.DataFrame, pending: pl.DataFrame) -> pl.DataFrame:
    """Return the number of leading complete states that each trajectory stores, if it stores any."""
    populations = pending.select("index", "population", pl.col("fork_step").fill_null(0))
    states = answers.group_by("index", "step").len().join(populations, on="index")
    complete_states = states.filter(pl.col("len") == pl.col("population")).sort("index", "step")
    is_consecutive = pl.col("step") - pl.col("fork_step") == pl.int_range(1, pl.len() + 1)
    return complete_states.group_by("index").agg(complete_count=is_consecutive.sum())
