"""The methods that use feedback from public tests or from an exposed grader."""

from collections.abc import Sequence

from tts_async.methods.method import Candidate, Method, Reply, State, Turn
from tts_async.methods.sampling import Parallel


class SelfDebug(Method):
    """Run the public tests, and revise the answer from their output until it passes (Chen et al., 2023)."""

    async def advance(self, turn: Turn, previous: State) -> Reply:
        answer = await previous[0]
        score = await turn.evaluate_answer(answer)
        if score.passed:
            return turn.end()
        has_value = score.passed is None and score.value is not None
        feedback = f"Score: {score.value:g}\n{score.feedback}" if has_value else score.feedback
        return await turn.ask("debug", answer=answer, feedback=feedback.strip())


class BestOfN(Parallel):
    """N independent answers, of which the feedback selects the best. It is the baseline of `SelfDebug`."""

    async def start(self, turn: Turn) -> Reply:
        reply = await turn.ask("answer")
        score = await turn.evaluate_answer(reply)
        return reply if score.value is None else reply.with_score(score.value)

    def output(self, state: Sequence[Candidate]) -> Sequence[Candidate]:
        best_score = max((answer.score for answer in state if answer.score is not None), default=None)
        return [answer for answer in state if answer.score == best_score]
