"""How many trajectories end stuck on an incorrect answer, and whether answers depend on earlier ones."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tts_async.config.job import STALL_STATES
from tts_async.pipeline.analysis.group import CORRECT, INCORRECT, NONE, Bools, Group, TrajectorySpan
from tts_async.pipeline.analysis.metrics.counting import count_equal_pairs, find_most_common
from tts_async.pipeline.analysis.metrics.lineage import tally_memory, tally_tree_memory
from tts_async.pipeline.analysis.metrics.metric import (
    GroupData,
    MissingData,
    Tally,
    auxiliary,
    make_tally,
    metric,
)


class Ending(NamedTuple):
    """How a trajectory's last `STALL_STATES` states ended."""

    stalled: bool
    stuck: bool  # It is stalled on an incorrect answer.
    # It is not stuck, but would be for some value of its missing final answers and verdicts.
    undetermined: bool


def _classify_ending(finals: list[int], verdicts: list[int], states: Sequence[Sequence[int]]) -> Ending:
    """Classify `states`, each of which has the indices of one state's outputs in `finals` and `verdicts`.

    A state's final answer is the most common one. A last state that is at least half correct is not stuck.
    """
    state_finals = {find_most_common([finals[row] for row in rows]) for rows in states}
    if len(states) < STALL_STATES or len(state_finals - {NONE}) > 1:
        return Ending(stalled=False, stuck=False, undetermined=False)
    shared_final = max(state_finals)  # NONE only if no state has a final answer.
    shared_verdicts = {verdicts[row] for rows in states for row in rows if finals[row] == shared_final}
    last_verdicts = [verdicts[row] for row in states[-1]]
    is_half_correct = last_verdicts.count(CORRECT) >= max(1, last_verdicts.count(INCORRECT))
    is_correct = CORRECT in shared_verdicts or is_half_correct
    stalled = NONE not in state_finals
    stuck = stalled and not is_correct and INCORRECT in shared_verdicts
    return Ending(stalled, stuck, undetermined=not (stuck or is_correct))


@lru_cache(1)
def find_endings(data: GroupData) -> list[Ending | None]:
    """Return the `Ending` of each trajectory of the group, or None where it is unknown."""
    group, answers = data.group, data.group.answers
    if not (_is_measurable(group) and (answers.final > NONE).any()):
        return [None] * len(group.trajectories)
    # Indexing single entries is much faster in lists than in arrays.
    finals, verdicts, is_output = answers.final.tolist(), answers.verdict.tolist(), answers.is_output.tolist()

    def classify_trajectory(span: TrajectorySpan) -> Ending:
        offsets = group.get_state_offsets(span)[-1 - STALL_STATES :].tolist()
        states = [[row for row in range(start, stop) if is_output[row]] for start, stop in pairwise(offsets)]
        return _classify_ending(finals, verdicts, states)

    return [classify_trajectory(span) if span.finished else None for span in group.trajectories]


def _is_measurable(group: Group) -> bool:
    """Return whether `group` is sequential, has ended, is graded and was allowed `STALL_STATES` states."""
    if group.stops_on_agreement or group.is_tree:
        return False
    if not (group.sequential and group.terminated and group.graded):
        return False
    max_attempts = max(span.max_attempts for span in group.trajectories)
    return group.max_state_count >= STALL_STATES or max_attempts >= STALL_STATES * group.population_size


@metric("Ended stuck", "repetition", paired=True)
def stuck_rate(data: GroupData) -> Tally | None:
    """The proportion of trajectories whose last three states have the same incorrect final answer."""
    group = data.group
    if not _is_measurable(group) or (group.size and not (group.answers.verdict >= INCORRECT).any()):
        return None
    known = [ending for ending in find_endings(data) if ending]
    unknown_count = len(group.trajectories) - len(known)
    undetermined_count = sum(ending.undetermined for ending in known)
    missing = MissingData(unknown_count, max_numerator_increase=unknown_count + undetermined_count)
    return make_tally(sum(ending.stuck for ending in known), len(known), missing)


@metric("Stuck by chance", "repetition")
def stuck_rate_independent(data: GroupData) -> Tally | None:
    """The control of `stuck_rate`: the same rule, applied to independent samples arranged as three states."""
    group, control = data.group, data.control
    if not (any(find_endings(data)) and (group.answers.verdict >= INCORRECT).any()):
        return None
    state_size = max(1, round(group.answers.is_output.sum() / len(group.state_sizes)))
    # Each block of samples imitates the last states of one trajectory.
    block_size, seed_count = STALL_STATES * state_size, len(group.trajectories)
    if control and control.graded and control.size >= block_size:
        answers, rows = control.answers, np.arange(control.size)
    else:  # The first states are independent samples too.
        answers, rows = group.answers, np.flatnonzero(group.answers.step == group.answers.step.min())
    block_count = min(seed_count, len(rows) // block_size)
    blocks = rows[: block_count * block_size].reshape(block_count, STALL_STATES, state_size).tolist()
    finals, verdicts = answers.final.tolist(), answers.verdict.tolist()
    stuck = [_classify_ending(finals, verdicts, states).stuck for states in blocks]
    return make_tally(seed_count * sum(stuck) / len(stuck), seed_count) if stuck else None


@metric("Memory", "repetition", kind="excess", paired=True)
@lru_cache(1)
def memory(data: GroupData) -> Tally | None:
    """How much more an answer agrees with its trajectory's previous state than other seeds' answers do.

    At 0, answers do not depend on the earlier ones. At 1, they never change.
    """
    return _tally_memory(data.group, data.group.answers.final > NONE)


@metric("Memory of the primary model", "repetition", kind="excess", paired=True)
def primary_memory(data: GroupData) -> Tally | None:
    """`memory` over the primary model's answers alone, so that another model's variety does not lower it."""
    answers = data.group.answers
    if answers.is_primary.all():
        return memory.compute_tally(data)
    return _tally_memory(data.group, (answers.final > NONE) & answers.is_primary)


@auxiliary
def other_model_share(data: GroupData) -> Tally | None:
    """The proportion of answers that a model other than the primary one wrote."""
    return make_tally((~data.group.answers.is_primary).sum(), data.group.size) if data.group.size else None


def _tally_memory(group: Group, mask: Bools) -> Tally | None:
    """Tally `memory` over the answers in `mask`, or return None with a single seed.

    Each answer is compared with the next state of its own trajectory that has answers in `mask`, and with the
    other seeds' answers at that step. Without memory, both agree with it equally often, given all earlier
    steps. So the numerator has mean 0 even if the distribution changes by step, or a trajectory's length
    depends on its answers. For the same reason, the sums are not divided by the trajectory's length.
    """
    if not (group.sequential and group.terminated and group.graded and mask.any()):
        return None
    if group.is_tree:
        return tally_tree_memory(group, mask)
    state_counts = [span.state_count for span in group.trajectories]
    trajectory_by_state = np.repeat(np.arange(len(state_counts)), state_counts)
    step_by_state = group.answers.step[group.state_offsets[:-1]].astype(np.intp)

    # From here on, the arrays have one entry per answer in `mask`.
    state = np.repeat(np.arange(len(step_by_state)), group.state_sizes)[mask]
    final, step = group.answers.final[mask], step_by_state[state]
    # The first later state that has any such answer. The last answers have none, and get their own state.
    next_state = state[np.minimum(state.searchsorted(state, "right"), len(state) - 1)]
    next_step = step_by_state[next_state]
    state_sizes = np.bincount(state)
    own_size = state_sizes[next_state]
    other_size = np.bincount(step)[next_step] - own_size
    has_next_state = (next_state > state) & (trajectory_by_state[next_state] == trajectory_by_state[state])
    is_compared = has_next_state & (other_size > 0)
    if not is_compared.any():
        return None

    own_match_count = count_equal_pairs((state, final), queries=(next_state, final))
    other_match_count = count_equal_pairs((step, final), queries=(next_step, final)) - own_match_count
    return tally_memory(
        own_match_count / own_size,
        other=other_match_count / np.maximum(other_size, 1),
        # The weights of a state's answers add up to the number of answers in the next state.
        weights=is_compared * own_size / state_sizes[state],
    )
