"""The programs that mock models write for the simulated code and circle-packing problems."""

import re
from random import Random

from tts_async.config.simulator import ModelBehaviour
from tts_async.utils.hashing import draw_stable_uniform

_PACKING_QUESTION = re.compile(r"Place ([1-9][0-9]{0,2}) circles")
_QUOTED_FILL = re.compile(r"^fill = (0\.[0-9]+)$", re.MULTILINE)
_MAX_FILL_GAIN = 0.12
_PACKING_PROGRAM = """```python
import json, math

count = {count}
fill = {fill:.4f}
side = math.ceil(math.sqrt(count))
cells = [divmod(index, side) for index in range(count)]
print(json.dumps([[(x + 0.5) / side, (y + 0.5) / side, fill / side / 2] for x, y in cells]))
```"""


def format_scale_function(factor: int) -> str:
    return f"```python\ndef scale(n):\n    return n * {factor}\n```"


def generate_packing(model: str, behaviour: ModelBehaviour, prompt: str, rng: Random) -> str | None:
    """Return a program for the circle-packing problem in `prompt`, or None if it has no such problem.

    The circles fill a share of their grid cells. A revision raises that share until it reaches a plateau that
    is planted for `model` and the problem. A model without attractors ignores the quoted program.
    """
    if not (question := _PACKING_QUESTION.search(prompt)):
        return None
    fill = rng.uniform(0.3, 0.5)
    if behaviour.attractors and (quoted_fills := _QUOTED_FILL.findall(prompt)):
        plateau = 0.6 + 0.39 * draw_stable_uniform("plateau", model, question[1])
        parent_fill = max(map(float, quoted_fills))
        fill = max(parent_fill, min(plateau, parent_fill + rng.uniform(0, _MAX_FILL_GAIN)))
    return _PACKING_PROGRAM.format(count=question[1], fill=fill)
