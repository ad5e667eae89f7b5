"""The order in which a question's options are shown, if the file's order could reveal the answer."""

import re
from collections.abc import Sequence

from tts_async.datasets.multiple_choice import OPTION_LETTERS, OptionSet, format_options
from tts_async.datasets.problem import Problem
from tts_async.utils.hashing import stable_hash

# An option about all the options before it, such as "None of the above".
_REFERS_TO_PRECEDING = re.compile(
    r"\b(?:all|none|both|neither|any|either|more than one)\b[\w ]{0,25}\b(?:above|preceding|foregoing)\W*$"
    r"|\b(?:all|none|neither|both) of the above\b"
    r"|^以上|^上述|^上記|\b(?:anteriores|ci-dessus|oben genannten|вышеперечисленн\w+)\b",
    re.IGNORECASE,
)
# An option about others that it names by letter or position, such as "Both B and C" or "Option A only".
_REFERS_TO_LABELS = re.compile(
    r"(?<![\w^_\\-])\(?[A-E]\)?(?:,| and| or| nor| &|, and| ?[和或与、]) ?\(?[A-E]\b(?![\w'=-]| ?=)"
    r"|\([a-e]\)(?:,| and| or| nor| &) ?\([a-e]\)|(?i:\b(?:both|neither) [a-e] (?:and|nor) [a-e]\b)"
    r"|(?i:\b(?:option|choice|answer)s?) \(?[A-E]\b|(?i:\b(?:first|last)(?: two| three)? (?:option|choice))"
)


def shuffle_options(options: OptionSet, *seed: object) -> list[int]:
    """Return the indexes of `options` in an order that depends on `seed` and keeps their meaning.

    Options such as "All of the above" come last. If one names others by letter, the file's order is kept.
    """
    texts = options.texts
    if any(map(_REFERS_TO_LABELS.search, texts)):
        return list(options.file_order or range(len(texts)))
    order = sorted(range(len(texts)), key=lambda index: stable_hash(*seed, index))
    # Alphabetical order does not reveal the answer, and puts "All" before "None".
    last = sorted(
        (index for index in order if _REFERS_TO_PRECEDING.search(texts[index])), key=texts.__getitem__
    )
    return [index for index in order if index not in last] + last


def restore_stored_order(problem: Problem, stored: Problem) -> None:
    """Give `problem` the option order of `stored`, if only `shuffle_options` can have changed it.

    Releases before 0.3.0 also shuffled options that refer to others, and a run's prompts must not change.
    """
    old_list, new_list = format_options(stored.choices), format_options(problem.choices)
    is_reordered = old_list != new_list and sorted(stored.choices) == sorted(problem.choices)
    if not is_reordered or problem.question.replace(new_list, old_list) != stored.question:
        return
    if not any(
        _REFERS_TO_LABELS.search(text) or _REFERS_TO_PRECEDING.search(text) for text in stored.choices
    ):
        return
    golds = [_relabel(gold, problem.choices, stored.choices) for gold in problem.golds]
    problem.question, problem.choices = stored.question, stored.choices
    problem.gold, problem.accepted = (golds[0] if golds else None), tuple(golds[1:])


def _relabel(letters: str, options: Sequence[str], reordered: Sequence[str]) -> str:
    """Return the letters in `reordered` of the `options` that `letters` name."""
    texts = (options[OPTION_LETTERS.index(letter)] for letter in letters)
    return "".join(sorted(OPTION_LETTERS[reordered.index(text)] for text in texts))
