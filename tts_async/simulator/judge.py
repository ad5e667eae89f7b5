"""The mock judge, which compares the reference answer in a prompt with the answer that follows it."""

import re
from fractions import Fraction

_REFERENCE = re.compile(r"(?:reference|gold|golden|ground[- ]truth) answer:\s*", re.IGNORECASE)
_FENCED = re.compile(r"\nBEGIN ([^\n]+)\n(.*)\nEND \1\n", re.DOTALL)
_MARKED_ANSWER = re.compile(r"\\boxed\{(.*)\}|<answer>(.*)</answer>")
_NUMBER = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30}|/[1-9][0-9]{0,30})?")


def generate_verdict(prompt: str) -> str | None:
    """Return the judge's reply to `prompt`, or None if `prompt` has no reference answer."""
    heading = _REFERENCE.search(prompt)
    if not heading:
        return None
    gold, _, remainder = prompt[heading.end() :].partition("\n\n")
    fenced = _FENCED.search(remainder)
    answer = fenced[2] if fenced else remainder
    marked_answers = _MARKED_ANSWER.findall(answer)
    if marked_answers:
        answer = "".join(marked_answers[-1])  # Only one of the pattern's two groups has text.
    if _parse_answer(answer) == _parse_answer(gold):
        return "The final answer means the same as the reference.\nVERDICT: CORRECT"
    return "The final answer differs from the reference.\nVERDICT: INCORRECT"


def _parse_answer(answer: str) -> Fraction | str:
    """Return `answer` as a fraction if it is a number, or else as text without spaces or dollar signs."""
    stripped = re.sub(r"[\s$]", "", answer).removesuffix(".")
    return Fraction(stripped) if _NUMBER.fullmatch(stripped) else stripped
