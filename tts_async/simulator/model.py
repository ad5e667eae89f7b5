"""A mock model, whose reply is a pure function of its name, the prompt, the seed and the temperature."""

import math
import re
from dataclasses import dataclass
from random import Random
from statistics import NormalDist

from tts_async.config.simulator import ModelBehaviour
from tts_async.simulator import judge, planted, programs, text_generation
from tts_async.simulator.approaches import Approach
from tts_async.simulator.questions import Question, parse_question
from tts_async.utils.hashing import draw_stable_uniform, stable_hash

# Instructions are searched for within this many characters of each end of a prompt.
_INSTRUCTION_CHARS = 400
_SOLUTION_REQUEST = re.compile(
    r"\\boxed\{\}|(?:your|the) final answer(?! is)|(?:updated|improved|revised|better) (?:answer|solution)"
)
_CRITIQUE_REQUEST = re.compile(r"critique|critici|review|feedback|wrong with|flaws|mistakes|errors")
_DESCRIPTION_REQUEST = re.compile(r"summar|describe|notes|main points|recap")
_RATINGS_IF_CORRECT = ("sure", "sure", "likely")
_RATINGS_IF_INCORRECT = ("sure", "likely", "impossible")


@dataclass(frozen=True, slots=True)
class SimulatedModel:
    name: str
    behaviour: ModelBehaviour

    def generate_reply(self, prompt: str, seed: int | None, temperature: float) -> str:
        """Return the verdict, rating, description, critique or solution that `prompt` requests."""
        instructions = _extract_instructions(prompt)
        if "incorrect" in instructions and (verdict := judge.generate_verdict(prompt)):
            return verdict

        behaviour = self.behaviour
        temperature = 0.0 if behaviour.greedy else temperature
        # At temperature 0, every seed gives the same reply.
        rng = Random(stable_hash(self.name, prompt, seed if temperature else None, float(temperature)))
        if packing := programs.generate_packing(self.name, behaviour, prompt, rng):
            return packing
        question = parse_question(prompt)
        quoted_approaches = text_generation.find_approaches(prompt)
        if quoted_approaches and (
            comment := self._generate_comment(instructions, question, quoted_approaches[-1], rng)
        ):
            return comment
        approach = planted.choose_next_approach(
            self.name, behaviour, question, quoted_approaches, temperature, rng
        )
        ending = _format_final_answer(prompt, planted.compute_final_answer(behaviour, question, approach))
        return text_generation.generate_solution(approach, ending, behaviour.reply_chars, rng)

    def _generate_comment(
        self, instructions: str, question: Question, approach: Approach, rng: Random
    ) -> str | None:
        """Return the rating, description or critique of `approach` that `instructions` ask for, if any."""
        behaviour, length = self.behaviour, self.behaviour.reply_chars
        if "sure" in instructions and "impossible" in instructions:  # The ratings that the prompt offers.
            is_correct = planted.compute_final_answer(behaviour, question, approach) == question.true_answer
            rating = rng.choice(_RATINGS_IF_CORRECT if is_correct else _RATINGS_IF_INCORRECT)
            return f"{text_generation.generate_critique(approach, length, rng)}\n{rating}"
        if _SOLUTION_REQUEST.search(instructions):
            return None
        if _DESCRIPTION_REQUEST.search(instructions):
            return text_generation.generate_description(approach, behaviour.wordings, length, rng)
        if _CRITIQUE_REQUEST.search(instructions):
            return text_generation.generate_critique(approach, length, rng)
        return None

    def generate_thinking(self, key: int) -> str:
        length = self.behaviour.thinking_chars
        return text_generation.generate_filler(length, Random(key)) if length else ""

    def sample_latency(self, seed: int) -> float:
        """Return the latency in seconds of the request with `seed`.

        It does not depend on the prompt, so that two schedulers can be compared on the same latencies.
        """
        median, sigma = self.behaviour.latency, self.behaviour.latency_sigma
        if not sigma:
            return median
        # A log-normal sample. `inv_cdf` is undefined at 0, so that draw is replaced by 0.5.
        return median * math.exp(NormalDist(0, sigma).inv_cdf(draw_stable_uniform(self.name, seed) or 0.5))


def _extract_instructions(prompt: str) -> str:
    """Return the first line and last paragraph of `prompt`, which surround the quoted material."""
    first_line = prompt[:_INSTRUCTION_CHARS].partition("\n")[0]
    last_paragraph = prompt[-_INSTRUCTION_CHARS:].rstrip().rpartition("\n\n")[2]
    return f"{first_line} {last_paragraph}".lower()


def _format_final_answer(prompt: str, value: int) -> str:
    """Return the final answer `value` in the format that `prompt` requests."""
    if "`scale(n)`" in prompt:
        return programs.format_scale_function(value)
    if "<answer>" in prompt:
        if "output grid" in prompt:  # A list of one grid, whose only row has the digits of `value`.
            return f"<answer>[[[{', '.join(str(value))}]]]</answer>"
        return f"<answer>{value}</answer>"
    if "The final answer is:" in prompt:
        return f"### The final answer is: $\\boxed{{{value}}}$"
    return f"So the answer is $\\boxed{{{value}}}$."
