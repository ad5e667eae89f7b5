"""Best-of-N with a reward model. Run it with reward_best_of_n.toml."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from tts_async import Candidate, Method, Reply, Turn


class RewardBestOfN(Method):
    """Score N independent answers with a reward model, and output the one with the highest score."""

    sizes: ClassVar[Mapping[str, int]] = {"population": 8}
    independent = True

    async def start(self, turn: Turn) -> Reply:
        answer = await turn.ask("answer")
        return answer.with_score(await turn.score_reply(answer, model="reward"))

    def output(self, state: Sequence[Candidate]) -> Sequence[Candidate]:
        return [max(state, key=lambda answer: answer.score or 0)]
