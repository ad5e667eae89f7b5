"""Builds the `Solution` to a question from its trajectory, for both `solve` and `serve`."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from tts_async.datasets.problem import Problem

# docs/serving.md and docs/running.md describe these values.
type IncompleteReason = Literal[
    "budget", "server_budget", "deadline", "shutdown", "stopped", "failed_calls", "vote"
]

SUMMED_COLUMNS = ("input_tokens", "output_tokens", "reasoning_tokens", "cached_tokens", "cost")


class Vote(NamedTuple):
    """One answer of a trajectory, without its text. The field names are stored column names."""

    step: int
    slot: int
    key: int
    final: str | None
    canonical: str | None
    finish_reason: str | None


@dataclass(frozen=True)
class Support:
    """The number of answers whose final answer is equivalent to `answer`."""

    answer: str | None
    votes: int  # In the state that the solution was selected from.
    all_states: int  # In the whole trajectory.


@dataclass(frozen=True, kw_only=True)
class Solution:
    """A question's answer, with its support and cost. Unknown values are None."""

    id: str
    question: str
    text: str | None = None  # A full response that gives the final answer.
    answer: str | None = None  # The final answer.
    correct: bool | None = None  # Only a question from a file can have a gold answer.
    state: int | None = None  # The state that the answer was selected from.
    support: tuple[Support, ...] = ()
    incomplete: IncompleteReason | None = None  # The reason that the method did not finish.
    calls: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    usd: float | None = None
    simulated: bool = False


class CallTotals:
    """The sums of `SUMMED_COLUMNS` over one trajectory's calls. A sum is None if any call lacks its value."""

    def __init__(self, *, is_priced: bool) -> None:
        self.call_count = 0
        self.sums: dict[str, Any] = dict.fromkeys(SUMMED_COLUMNS, 0)
        self._is_priced = is_priced

    @property
    def usd(self) -> float | None:
        """The cost of the calls. Without any call, it is 0 for priced models and None for others."""
        cost = self.sums["cost"]
        is_known = cost is not None and (self.call_count or self._is_priced)
        return float(cost) if is_known else None

    def add_call(self, row: Mapping[str, Any]) -> None:
        """Add a `row` of the `calls` table."""
        self.call_count += 1
        for name, total in self.sums.items():
            self.sums[name] = None if total is None or row[name] is None else total + row[name]


def build_solution(
    problem: Problem,
    votes: Collection[Vote],
    totals: CallTotals,
    select_output_slots: Callable[[Sequence[Vote]], Collection[int]],
    *,
    population: int,
    planned_count: int,
    interruption: IncompleteReason | None,
    simulated: bool,
) -> tuple[Solution, Vote | None]:
    """Return the solution that `votes` give to `problem`, and the selected vote, if there is one.

    The caller adds that vote's `text` and `correct`. With fewer than `planned_count` votes, the solution is
    incomplete because of `interruption` or, if that is None, because of failed calls.
    """
    is_incomplete = len(votes) < planned_count
    solution = Solution(
        id=problem.id,
        question=problem.question,
        incomplete=(interruption or "failed_calls") if is_incomplete else None,
        calls=totals.call_count,
        input_tokens=totals.sums["input_tokens"],
        output_tokens=totals.sums["output_tokens"],
        usd=totals.usd,
        simulated=simulated,
    )
    if not votes:
        return solution, None
    interrupted = is_incomplete and interruption is not None
    best, support = select_answer(votes, population, select_output_slots, interrupted=interrupted)
    return replace(solution, answer=best.final, state=best.step, support=support), best


def select_answer(
    votes: Collection[Vote],
    population: int,
    select_output_slots: Callable[[Sequence[Vote]], Collection[int]],
    *,
    interrupted: bool,
) -> tuple[Vote, tuple[Support, ...]]:
    """Return a vote for the most common final answer among the last state's outputs, and all `Support`s.

    `select_output_slots` applies the method's output function (f_o) to a state. If `interrupted` is true, the
    last complete state is used, because short responses arrive first and would bias a partial state.
    Otherwise, answers are missing only after failed calls, and more than half of `population` is enough.
    """
    votes = sorted(votes)
    min_size = population if interrupted else population // 2 + 1
    state_sizes = Counter(vote.step for vote in votes)
    step = max((step for step, size in state_sizes.items() if size >= min_size), default=votes[0].step)
    state = [vote for vote in votes if vote.step == step]
    output_slots = select_output_slots(state)
    outputs = [vote for vote in state if vote.slot in output_slots] or state
    counts = Counter(vote.canonical for vote in outputs)
    # Prefer a vote that has a final answer, then the most common one, then one that is not truncated.
    best = max(
        outputs,
        key=lambda vote: (vote.canonical is not None, counts[vote.canonical], vote.finish_reason != "length"),
    )
    return best, _count_support(votes, best)


def _count_support(votes: Sequence[Vote], best: Vote) -> tuple[Support, ...]:
    """Return the votes for each final answer, ordered by their number in the state of `best`."""
    # Show each canonical form as its first vote wrote it, or as `best` wrote it.
    spellings = {vote.canonical: vote.final for vote in (*reversed(votes), best)}
    state_counts = Counter(vote.canonical for vote in votes if vote.step == best.step)
    total_counts = Counter(vote.canonical for vote in votes)
    supports = (Support(spellings[form], state_counts[form], count) for form, count in total_counts.items())
    return tuple(sorted(supports, key=lambda support: (-support.votes, -support.all_states)))
