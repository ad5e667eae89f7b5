"""A vote weighted by the model's confidence. Run it with confidence_vote.toml."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tts_async import Candidate, Method, Reply, Turn


class ConfidenceVote(Method):
    """Weight each vote by the geometric mean of its token probabilities. Requires logprobs = true."""

    sizes: ClassVar[Mapping[str, int]] = {"population": 8}
    independent = True

    async def start(self, turn: Turn) -> Reply:
        answer = await turn.ask("answer")
        return answer.with_score(answer.confidence or 0)  # An empty reply has no logprobs.

    def output(self, state: Sequence[Candidate]) -> Sequence[Candidate]:
        weights: dict[str, float] = defaultdict(float)
        for answer in state:
            if answer.final is not None:
                weights[answer.final] += answer.score
        winner = max(weights, key=weights.get, default=None)
        return [answer for answer in state if answer.final == winner]
