"""The rules of `stop = "agreement"`. Their only input is the final answers, in order of position.

Generation applies them, and the analysis replays them on runs without early stopping. A stored trajectory
does not record the parameters of the rule that ended it, so different parameters would need a new rule name.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

# Equivalent final answers are equal votes. A reply without a final answer is None.
type Vote = Hashable | None

# The number of recent answers that `has_converged` examines, rounded up to complete states.
CONVERGENCE_WINDOW = 4


def is_vote_decided(leader: int, runner_up: int, samples: int, margin: float = 3) -> bool:
    """Return whether to stop after `samples` samples, given the vote counts of the `leader` and `runner_up`.

    A stronger runner-up requires a larger lead. Each sample lowers the threshold slightly, which ends votes
    whose samples all differ or have no final answer. With the default `margin`, the result is true from 3
    unanimous samples, or from 27 samples without a final answer.
    """
    return leader - 1.5 * runner_up + samples / 9 >= margin


def compute_next_checkpoint(sample_count: int) -> int:
    """Return the next checkpoint, which is a sample count at which the votes are counted.

    The spacing is 10% of `sample_count`, and at least 1, so that a long vote needs few waves.
    """
    return sample_count + max(1, sample_count // 10)


def count_required_samples(votes: Sequence[Vote]) -> int:
    """Return the first checkpoint at which the vote could be decided, given the `votes` so far.

    That is `len(votes)` if it is decided now. A wave ends there, so it never requests an unnecessary sample.
    """
    counts = Counter(vote for vote in votes if vote is not None)
    leader, runner_up, *_ = *sorted(counts.values(), reverse=True), 0, 0  # The zeros pad a short list.
    checkpoint = 1
    while checkpoint < len(votes):
        checkpoint = compute_next_checkpoint(checkpoint)
    # The earliest decision occurs if every further sample votes for the leader.
    while not is_vote_decided(leader + checkpoint - len(votes), runner_up, checkpoint):
        checkpoint = compute_next_checkpoint(checkpoint)
    return checkpoint


def compute_wave_ends(votes: Sequence[Vote]) -> list[int]:
    """Return the sample count at the end of each wave, had `votes` been sampled with early stopping."""
    ends = [0]
    while (end := min(count_required_samples(votes[: ends[-1]]), len(votes))) > ends[-1]:
        ends.append(end)
    return ends[1:]


def has_converged(states: Sequence[Sequence[Vote]]) -> bool:
    """Return whether at least 90% of the most recent votes in `states` are for one final answer."""
    window: list[Vote] = []
    for state in reversed(states):
        window += state
        if len(window) >= CONVERGENCE_WINDOW:
            counts = Counter(vote for vote in window if vote is not None)
            return 10 * max(counts.values(), default=0) >= 9 * len(window)
    return False
