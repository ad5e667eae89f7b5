"""The planted dynamics: which approach a mock model uses next, and the final answer of each approach."""

import math
from collections.abc import Sequence
from functools import lru_cache
from random import Random

from tts_async.config.simulator import ModelBehaviour
from tts_async.simulator.approaches import APPROACHES, Approach
from tts_async.simulator.questions import Question
from tts_async.utils.hashing import draw_stable_uniform, stable_hash

REPERTOIRE_SIZE = 15  # The number of non-attractor approaches that a model samples at temperature 1.


def get_attractors(model: str, behaviour: ModelBehaviour, question: Question) -> Sequence[Approach]:
    """Return the approaches to `question` that `model` always keeps once a prompt quotes them."""
    return _rank_approaches(model, question)[: behaviour.attractors]


def choose_next_approach(
    model: str,
    behaviour: ModelBehaviour,
    question: Question,
    quoted_approaches: Sequence[Approach],
    temperature: float,
    rng: Random,
) -> Approach:
    """Return the approach of the next solution, given the `quoted_approaches` in the prompt.

    The model keeps a quoted attractor. Otherwise it enters an attractor with a fixed probability, or samples
    another approach. A first answer, which quotes nothing, is never in an attractor.
    """
    attractors = get_attractors(model, behaviour, question)
    if quoted_attractors := [approach for approach in quoted_approaches if approach in attractors]:
        return max(quoted_attractors, key=quoted_attractors.count)
    if quoted_approaches and attractors and rng.random() < _compute_capture_probability(behaviour):
        return rng.choice(attractors)
    repertoire_size = max(1, math.ceil(REPERTOIRE_SIZE * min(temperature, 2)))
    return _rank_approaches(model, question)[len(attractors) + rng.randrange(repertoire_size)]


def compute_final_answer(behaviour: ModelBehaviour, question: Question, approach: Approach) -> int:
    """Return the final answer that `approach` gives for `question`."""
    # An incorrect approach exceeds the true answer by a fixed amount from 1 to 40.
    offset = 1 + stable_hash("slip", question.text, approach.name) % 40
    if question.true_answer is None:
        return offset
    # Problems differ in difficulty. The exponent keeps the mean probability at `accuracy`.
    ease = draw_stable_uniform("ease", question.text)
    correct_probability = ease ** (1 / behaviour.accuracy - 1) if behaviour.accuracy else 0
    is_correct = draw_stable_uniform("sound", question.text, approach.name) < correct_probability
    return question.true_answer + (0 if is_correct else offset)


def population_hit_by_4(behaviour: ModelBehaviour, population: int, parents: int) -> float:
    """Return the probability that at least half of an RSA population is in an attractor by state 4.

    Each answer aggregates `parents` of the `population` previous answers. The result is exact for a model
    with one attractor.
    """
    hit_threshold = math.ceil(population / 2)
    entry_probability = _compute_capture_probability(behaviour)
    # The probability of each number of answers in the attractor, for the counts that are not yet a hit.
    distribution = {0: 1.0}
    for _ in range(3):  # The steps from state 1 to state 4.
        next_distribution = dict.fromkeys(range(hit_threshold), 0.0)
        for inside_count, probability in distribution.items():
            # A new answer stays outside if all its parents are outside and it does not enter by chance.
            parents_outside = math.comb(population - inside_count, parents) / math.comb(population, parents)
            outside = parents_outside * (1 - entry_probability)
            for count in next_distribution:
                binomial = (
                    math.comb(population, count) * (1 - outside) ** count * outside ** (population - count)
                )
                next_distribution[count] += probability * binomial
        distribution = next_distribution
    return 1 - sum(distribution.values())


def _compute_capture_probability(behaviour: ModelBehaviour) -> float:
    """Return the per-step probability of entering an attractor. State 4 is three steps after state 1."""
    return 1 - math.cbrt(1 - behaviour.hit_by_4)


@lru_cache(maxsize=16_384)
def _rank_approaches(model: str, question: Question) -> list[Approach]:
    """Return all approaches in a fixed pseudo-random order for `model` and `question`."""
    return sorted(APPROACHES, key=lambda approach: stable_hash(model, question.text, approach.name))
