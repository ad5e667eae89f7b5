from collections.abc import Mapping, Sequence
from typing import ClassVar

from tts_async.methods.method import Method, Reply, State, Turn


class RecursiveSelfAggregation(Method):
    """Aggregate K random answers of the previous state into each of N new ones (Venkatraman et al., 2025)."""

    sizes: ClassVar[Mapping[str, int]] = {"states": 5, "population": 12, "parents": 3}

    async def advance(self, turn: Turn, previous: State) -> Reply:
        parents = [await previous[slot] for slot in turn.sample(len(previous), self.parents)]
        prompt = "aggregate" if self.parents > 1 else "refine_candidate"
        return await turn.ask(prompt, candidates=_format_candidates(parents))


def _format_candidates(parents: Sequence[Reply]) -> str:
    return "\n\n".join(f"Candidate {number}:\n{text}" for number, text in enumerate(parents, 1))
