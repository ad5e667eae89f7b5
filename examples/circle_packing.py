"""A program search: a grader that scores circle packings, and a bandit policy that chooses the model."""

import json
import math
from collections import Counter
from itertools import combinations

from tts_async import Score, run_code

TOLERANCE = 1e-9


def score_packing(final, problem):
    """Run the program `final` in the sandbox, and score its output here, where it cannot interfere."""
    execution = run_code(final, cpu_seconds=20)
    if not execution.succeeded:
        return Score(None, feedback=execution.exceeded_limit or execution.stderr[-500:])
    try:
        circles = [(float(x), float(y), float(radius)) for x, y, radius in json.loads(execution.stdout)]
    except ValueError, TypeError, OverflowError:
        return Score(None, feedback="The output is not a JSON list of [x, y, radius].")
    if len(circles) != problem.columns["circle_count"]:
        return Score(None, feedback=f"There are {len(circles)} circles.")
    if not all(0 <= radius <= gap + TOLERANCE for x, y, radius in circles for gap in (x, y, 1 - x, 1 - y)):
        return Score(None, feedback="A circle is not inside the square.")
    if any(math.dist(a[:2], b[:2]) < a[2] + b[2] - TOLERANCE for a, b in combinations(circles, 2)):
        return Score(None, feedback="Two circles overlap.")
    return Score(sum(radius for _, _, radius in circles))


def compute_bandit_weights(draw):
    """Weight each model by its estimated chance of improving on its parent, in this chain so far."""
    attempts, improvements = Counter(), Counter()
    answer = draw.parents[0] if draw.parents else None
    while answer and answer.parents:
        parent = answer.parents[0]
        attempts[answer.drawn] += 1
        improvements[answer.drawn] += answer.score is not None and answer.score > (parent.score or 0)
        answer = parent
    return [(improvements[model] + 1) / (attempts[model] + 2) for model in draw.models]
