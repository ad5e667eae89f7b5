"""Multi-agent debate as a custom method. Run it with debate.toml."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tts_async import Candidate, Method, Reply, State, Turn


class Debate(Method):
    """Each agent reads the others' answers and then revises its own (Du et al., 2023)."""

    sizes: ClassVar[Mapping[str, int]] = {"states": 6, "population": 3}

    async def advance(self, turn: Turn, previous: State) -> Reply:
        own = await previous[turn.slot]
        others = [await previous[slot] for slot in range(len(previous)) if slot != turn.slot]
        quoted = "\n\n".join(f"Another solver wrote:\n{answer}" for answer in others)
        return await turn.ask("debate", own=own, others=quoted)

    def output(self, state: Sequence[Candidate]) -> Sequence[Candidate]:
        """Return the answers that have the most common final answer."""
        votes = Counter(answer.final for answer in state if answer.final is not None)
        leaders = {final for final, count in votes.items() if count == max(votes.values())}
        return [answer for answer in state if answer.final in leaders] or state
