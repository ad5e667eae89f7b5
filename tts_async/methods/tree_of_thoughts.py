import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tts_async.methods.method import Candidate, Method, Reply, State, Turn

PROPOSALS_PER_PARENT = 3
VALUATIONS_PER_NODE = 2
VERDICT_SCORES = {"sure": 20.0, "likely": 1.0, "impossible": 0.001}


class TreeOfThoughts(Method):
    """Search breadth-first, expanding the best third of each state threefold (Yao et al., 2023)."""

    sizes: ClassVar[Mapping[str, int]] = {"states": 4, "population": 15}

    async def start(self, turn: Turn) -> Reply:
        return await _propose_node(turn, "")

    async def advance(self, turn: Turn, previous: State) -> Reply:
        nodes = await previous.peek()
        ranked = sorted(range(len(nodes)), key=lambda slot: -(nodes[slot].score or 0))
        return await _propose_node(turn, await previous[ranked[turn.slot // PROPOSALS_PER_PARENT]])

    def output(self, state: Sequence[Candidate]) -> Sequence[Candidate]:
        best_score = max(node.score or 0 for node in state)
        return [node for node in state if (node.score or 0) == best_score]


async def _propose_node(turn: Turn, thought: Reply | str) -> Reply:
    """Return a continuation of `thought`, scored by the sum of the model's valuations of it."""
    node = await turn.ask("propose", thought=thought)
    valuations = [await turn.ask("value", thought=node) for _ in range(VALUATIONS_PER_NODE)]
    return node.with_score(sum(map(_parse_valuation, valuations)))


def _parse_valuation(valuation: Reply) -> float:
    """Return the score of the last verdict in `valuation` that does not follow "not", or else 0."""
    verdicts = re.findall(r"\b(?<!not )(sure|likely|impossible)\b", valuation.text.lower())
    return VERDICT_SCORES[verdicts[-1]] if verdicts else 0.0
