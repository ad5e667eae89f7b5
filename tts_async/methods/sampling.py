"""The methods that sample answers without feedback."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tts_async.methods.method import Candidate, Method, Reply, State, Turn


class Direct(Method):
    """A single answer."""

    sizes: ClassVar[Mapping[str, int]] = {}

    async def advance(self, turn: Turn, previous: State) -> Reply:
        return await self.start(turn)


class Parallel(Direct):
    """N independent answers and a majority vote (Wang et al., 2023)."""

    sizes: ClassVar[Mapping[str, int]] = {"population": 60}
    independent = True

    def output(self, state: Sequence[Candidate]) -> Sequence[Candidate]:
        votes: Counter[str | None] = Counter(answer.final for answer in state if answer.final is not None)
        max_votes = max(votes.values(), default=0)
        return [answer for answer in state if votes[answer.final] == max_votes]
