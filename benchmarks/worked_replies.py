"""Synthetic replies in Markdown and LaTeX, which compress and render about as real worked solutions do."""

from random import Random

from tts_async.simulator.text_generation import generate_filler

_FORMULAS = (
    r"\frac{{{0}}}{{{1}}} + {x}^{{{2}}}",
    r"{x}_{{{2}}} \equiv {0} \pmod{{{1}}}",
    r"\sqrt{{{0} {x} + {2}}} \le {1}",
    r"\sum_{{k=1}}^{{{0}}} \binom{{k}}{{{2}}} {x}^k = {1}",
    r"\left( {x} - {2} \right)^2 = {0} \cdot {1}",
    "{x} = {0}",
    "{x}",
)


def generate_worked_replies(count: int, length: int) -> list[str]:
    rng = Random(0)
    return [_generate_reply(rng, length) for _ in range(count)]


def _generate_reply(rng: Random, length: int) -> str:
    def draw_formula() -> str:
        numbers = rng.randrange(60), rng.randrange(400), rng.randrange(9)
        return rng.choice(_FORMULAS).format(*numbers, x=rng.choice("abnxy"))

    def draw_words() -> str:
        return generate_filler(rng.randrange(60, 300), rng).replace("$", "")

    text, step = "", 0
    while len(text) < length:
        step += 1
        text += (
            f"**Step {step}.** {draw_words()} \\({draw_formula()}\\) {draw_words()} \\({draw_formula()}\\):\n"
        )
        text += f"\\[\n{draw_formula()}\n\\]\n"
        text += f"- {draw_words()} \\({draw_formula()}\\) and \\({draw_formula()}\\)\n\n"
    return text[:length]
