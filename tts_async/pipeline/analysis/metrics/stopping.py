"""Metrics of what `stop = "agreement"` would have saved and lost, replayed on complete trajectories."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tts_async.methods.stopping_rules import compute_wave_ends, has_converged
from tts_async.pipeline.analysis.group import CORRECT, INCORRECT, NONE, Bools, Group, Ints, TrajectorySpan
from tts_async.pipeline.analysis.metrics import outcomes
from tts_async.pipeline.analysis.metrics.metric import GroupData, Tally, make_tally, metric


class _Replay(NamedTuple):
    """A finished trajectory as it ran (`full_*`), and as it would have run with stopping (`stopped_*`)."""

    full_rows: slice
    stopped_rows: slice
    # The rows from which the output is drawn.
    full_outputs: Ints
    stopped_outputs: Ints
    has_tokens: bool


@lru_cache(1)
def _replay_stopping(data: GroupData) -> list[_Replay]:
    """Apply the stopping rule to each finished trajectory of the group for which there is a rule."""
    group = data.group
    if group.is_tree or not (group.size and group.terminated and group.graded):
        return []
    # Without verdicts, the savings would be reported with no measure of what they cost.
    if group.is_scored and not (group.answers.verdict >= INCORRECT).any():
        return []
    finals = [final if final > NONE else None for final in group.answers.final.tolist()]
    spans = [span for span in group.trajectories if span.finished]
    if group.sequential:
        return [_replay_sequential(group, span, finals) for span in spans]
    if group.exchangeable:
        return [_replay_vote(group, span, finals) for span in spans if span.max_attempts > 1]
    return []


def _replay_sequential(group: Group, span: TrajectorySpan, finals: list[int | None]) -> _Replay:
    """Stop the trajectory `span` at the first state at which it has converged. `finals` is by row."""
    offsets = group.get_state_offsets(span).tolist()
    states: list[list[int | None]] = []
    for start, stop in pairwise(offsets):
        states.append(finals[start:stop])
        if has_converged(states):
            break
    return _Replay(
        full_rows=span.rows,
        stopped_rows=slice(span.rows.start, stop),
        full_outputs=_find_output_rows(group, offsets[-2], offsets[-1]),
        stopped_outputs=_find_output_rows(group, start, stop),
        has_tokens=span.tokens is not None,
    )


def _replay_vote(group: Group, span: TrajectorySpan, finals: list[int | None]) -> _Replay:
    """Stop the samples of `span` after the last wave that a vote would request. `finals` is by row."""
    start = span.rows.start
    stop = start + compute_wave_ends(finals[span.rows])[-1]
    return _Replay(
        full_rows=span.rows,
        stopped_rows=slice(start, stop),
        full_outputs=_find_majority_rows(group, start, span.rows.stop),
        stopped_outputs=_find_majority_rows(group, start, stop),
        has_tokens=span.tokens is not None,
    )


def _find_output_rows(group: Group, start: int, stop: int) -> Ints:
    return start + np.flatnonzero(group.answers.is_output[start:stop])


def _find_majority_rows(group: Group, start: int, stop: int) -> Ints:
    """Return the rows from `start` to `stop` whose final answer wins a majority vote among those rows."""
    return start + np.flatnonzero(outcomes.mark_majority(group.answers.final[start:stop]))


def _select_correctness(group: Group, rows: Ints | slice) -> Bools:
    """Return whether each of `rows` is correct, omitting those without a verdict."""
    verdict = group.answers.verdict[rows]
    correct: Bools = verdict[verdict >= INCORRECT] == CORRECT
    return correct


@metric("Tokens saved", "stopping")
def stop_tokens_saved(data: GroupData) -> Tally | None:
    """The proportion of output tokens that stopping would have saved."""
    replays, tokens = _replay_stopping(data), data.group.answers.tokens
    if not (replays and all(replay.has_tokens for replay in replays)):
        return None
    total = sum(tokens[replay.full_rows].sum() for replay in replays)
    return make_tally(total - sum(tokens[replay.stopped_rows].sum() for replay in replays), total)


@metric("Answers saved", "stopping")
def stop_answers_saved(data: GroupData) -> Tally | None:
    """The proportion of answers that stopping would have saved, or did save if the experiment uses it."""
    if (group := data.group).stops_on_agreement:
        allowed = sum(span.max_attempts for span in group.trajectories)
        return make_tally(allowed - group.size, allowed) if group.finished else None
    replays = _replay_stopping(data)
    total = sum(replay.full_rows.stop - replay.full_rows.start for replay in replays)
    saved = sum(replay.full_rows.stop - replay.stopped_rows.stop for replay in replays)
    return make_tally(saved, total) if replays else None


@metric("Change in accuracy", "stopping", kind="excess")
def stop_accuracy_change(data: GroupData) -> Tally | None:
    """Accuracy with stopping minus accuracy without. Independent samples use a majority vote for both."""
    changes = []
    for replay in _replay_stopping(data):
        stopped = _select_correctness(data.group, replay.stopped_outputs)
        full = _select_correctness(data.group, replay.full_outputs)
        if stopped.size and full.size:
            changes.append(stopped.mean() - full.mean())
    return make_tally(sum(changes), len(changes)) if changes else None


@metric("Change in coverage", "stopping", kind="excess")
def stop_coverage_change(data: GroupData) -> Tally | None:
    """Coverage with stopping minus coverage without."""
    changes = []
    for replay in _replay_stopping(data):
        stopped = _select_correctness(data.group, replay.stopped_rows)
        full = _select_correctness(data.group, replay.full_rows)
        if stopped.size:
            changes.append(int(stopped.any()) - int(full.any()))
    return make_tally(sum(changes), len(changes)) if changes else None


# The only metrics that are valid for an experiment that stops on agreement. The others measure how answers
# evolve, and would be biased because the rule ends exactly those trajectories whose answers stop changing.
EARLY_STOPPING_METRICS = (
    *(outcomes.accuracy, outcomes.accuracy_by_attempt, outcomes.accuracy_by_state),
    *(outcomes.coverage, outcomes.coverage_by_attempt, outcomes.lone_verdict),
    *(outcomes.usd_by_attempt, outcomes.tokens_by_attempt, outcomes.finished),
    *(outcomes.attempts_needed, outcomes.attempts_allowed, stop_answers_saved),
)
