"""Parse the options of multiple-choice questions, and resolve which options a gold answer refers to."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_uppercase
from typing import Any, NamedTuple

from tts_async.datasets.cells import cell_to_text, parse_literal
from tts_async.datasets.columns import format_quoted_list, normalize_name
from tts_async.errors import InputError

OPTION_LETTERS = ascii_uppercase
# `A.`, `(A)`, `a )` or `A:`. Lowercase `a.` and `a:` are excluded, because they occur in formulas.
_LABEL = re.compile(r"(?<![A-Za-z0-9(\\])(?:[(\[]?([A-Za-z]) ?[)\]]|([A-Z])[.:\uff0e\uff1a、])[ \t]*")
# One letter with optional text, such as `b`, `(B)` or `B. Paris`, or several, such as `A, C`.
_LETTER_ANSWER = re.compile(r"\(?([A-Za-z])(?:\)?\.?|[).:] .*)|([A-Z](?:[,; ]*[A-Z])+)", re.DOTALL)
_INDEX_ANSWER = re.compile(r"(\d\d?)(?:\.0)?", re.ASCII)


class OptionSet(NamedTuple):
    """A question's options, in the file's order."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # The file's labels for the options, if it has any.
    # Set if the file marks the correct options directly. Its order may then reveal them.
    correct_indexes: tuple[int, ...] = ()
    numbered_from_one: bool = False  # True for columns such as option1 and option2.
    file_order: tuple[int, ...] = ()  # The indexes of `texts` in the order of their columns, if that differs.


def parse_options(value: Any, location: str) -> OptionSet | None:
    """Return the options in the cell `value`, or None if it is empty.

    `value` is a list, an object, or one string with lettered options. Anything else raises InputError.
    """
    value = parse_literal(value)
    if isinstance(value, list) and value and all(isinstance(item, dict) and "text" in item for item in value):
        # Transpose [{"text": ..., "label": ...}, ...] into {"text": [...], "label": [...]}.
        value = {key: [item.get(key) for item in value] for key in value[0]}
    if isinstance(value, dict):
        options = _parse_option_object({key: item for key, item in value.items() if item is not None})
    elif isinstance(value, list):
        options = _parse_option_list(value)
    elif (text := cell_to_text(value).strip()) in ("", "NA", "None"):
        return None
    else:
        options = OptionSet(texts) if (texts := parse_lettered_options(text)) else None
    if options is None or len(options.texts) > len(OPTION_LETTERS):
        raise InputError(
            f"{location}: {format_quoted_list([cell_to_text(value)])} is not a list of at most 26 options. "
            'Write them as ["first", "second"], or set columns = { options = "" } if these are not options.'
        )
    return options if options.texts else None


def _parse_option_list(values: list[Any]) -> OptionSet | None:
    """Return `values` as options without their letter labels, or None if any of them is an object."""
    if any(isinstance(value, dict) for value in values):
        return None
    texts = [cell_to_text(value).strip() for value in values]
    while texts and not texts[-1]:  # In a table, rows with fewer options have empty trailing columns.
        texts.pop()
    # Strip the labels only if the options are labelled A, B, C... in order.
    labels = [_LABEL.match(text) for text in texts]
    if "".join(_get_letter(label) for label in labels if label) == OPTION_LETTERS[: len(texts)]:
        texts = [text[label.end() :] or text for text, label in zip(texts, labels, strict=True) if label]
    return OptionSet(tuple(texts))


def _parse_option_object(value: dict[str, Any]) -> OptionSet | None:
    """Parse `{"text": [...], "label": [...]}`, `{text: 0 or 1, ...}` or `{"A": text, ...}`."""
    texts = next((value[key] for key in ("text", "choices") if isinstance(value.get(key), list)), None)
    if texts is not None:
        options = _parse_option_list(texts)
        # One item per option: either its label, or 1 or 0 for correct or incorrect.
        marks = value.get("label") or value.get("labels") or []
        if options and (correct_indexes := _find_marked_indexes(marks)):
            return options._replace(correct_indexes=correct_indexes)
        return options and options._replace(labels=tuple(map(cell_to_text, marks)))
    if correct_indexes := _find_marked_indexes(list(value.values())):
        options = _parse_option_list(list(value))
        return options and options._replace(correct_indexes=correct_indexes)
    if not all(re.fullmatch(r"[A-Za-z]|\d\d?", str(key)) for key in value):
        return None
    labels = sorted(value, key=lambda label: str(label).zfill(2))
    return OptionSet(tuple(cell_to_text(value[label]).strip() for label in labels), tuple(map(str, labels)))


def _find_marked_indexes(marks: Sequence[Any]) -> tuple[int, ...]:
    """Return the indexes of the ones if `marks` are all 0 or 1, as in BIG-bench and TruthfulQA."""
    scores = [None if isinstance(mark, str) else cell_to_text(mark).removesuffix(".0") for mark in marks]
    if not set(scores) <= {"0", "1"}:
        return ()
    return tuple(index for index, score in enumerate(scores) if score == "1")


def _get_letter(label: re.Match[str]) -> str:
    return (label[1] or label[2]).upper()


def parse_lettered_options(text: str) -> tuple[str, ...]:
    """Return the option texts in `text`, such as ("40", "42") for `A) 40 B) 42`.

    The options are the longest sequence of two or more labels A, B, C... On a tie, the last one is used.
    """
    sequence: list[re.Match[str]] = []
    longest: list[re.Match[str]] = []
    for label in _LABEL.finditer(text):
        if _get_letter(label) == "A":
            sequence = [label]
        elif _get_letter(label) == OPTION_LETTERS[len(sequence) : len(sequence) + 1]:
            sequence.append(label)
        longest = sequence if len(sequence) >= max(2, len(longest)) else longest
    ends = [label.start() for label in longest[1:]] + [len(text)]
    return tuple(
        text[label.end() : end].strip().removesuffix(",").rstrip()
        for label, end in zip(longest, ends, strict=False)
    )


def find_displayed_order(question: str, texts: Sequence[str]) -> list[int] | None:
    """Return the index in `texts` of the options A, B, C... that `question` displays.

    Return None unless `question` displays every option with a letter.
    """
    if not all(text in question for text in texts):
        return None
    longest_first = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    index_by_letter: dict[str, int] = {}
    for label in _LABEL.finditer(question):
        matches = [index for index in longest_first if question.startswith(texts[index], label.end())]
        if matches:
            letter = _get_letter(label)
            position = OPTION_LETTERS.index(letter)
            # Among options with identical text, prefer the one at the letter's position.
            is_in_position = position in matches and texts[position] == texts[matches[0]]
            index_by_letter[letter] = position if is_in_position else matches[0]
    order = [index_by_letter.get(letter, -1) for letter in OPTION_LETTERS[: len(texts)]]
    return order if sorted(order) == list(range(len(texts))) else None


def format_options(texts: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(OPTION_LETTERS, texts, strict=False))


def _match_by_letter(gold: str, options: OptionSet) -> list[int]:
    """Return the indexes of the options that `gold` names by the file's label or by letters."""
    if gold in options.labels:
        return [options.labels.index(gold)]
    if match := _LETTER_ANSWER.fullmatch(gold):
        return [OPTION_LETTERS.index(letter) for letter in normalize_name(match[1] or match[2]).upper()]
    return []


def _match_by_text(gold: str, options: OptionSet) -> list[int]:
    """Return the index of the option with the text `gold` in a list, preferring an exact match."""
    if gold in options.texts:
        return [options.texts.index(gold)]
    gold, *texts = (text.casefold().removesuffix(".0").removesuffix(".") for text in (gold, *options.texts))
    return [texts.index(gold)] if gold in texts else []


def _match_by_index(gold: str, options: OptionSet, first_index: int) -> list[int]:
    """Return in a list the index of the option with the number `gold`, counted from `first_index`."""
    match = _INDEX_ANSWER.fullmatch(gold)
    return [int(match[1]) - first_index] if match else []


# The formats in which a gold answer can refer to options, keyed by their `answer_is` value. Each matcher
# returns the indexes of the options, or an empty list if the answer is not in its format.
ANSWER_FORMATS: dict[str, Callable[[str, OptionSet], list[int]]] = {
    "letter": _match_by_letter,
    "text": _match_by_text,
    "index_from_0": partial(_match_by_index, first_index=0),
    "index_from_1": partial(_match_by_index, first_index=1),
}


def match_options(golds: Sequence[str], options: OptionSet, answer_format: str) -> tuple[int, ...]:
    """Return the indexes of the `options` that `golds` refer to in `answer_format`.

    Return an empty tuple unless every one of `golds` refers to an existing option.
    """
    matches = [ANSWER_FORMATS[answer_format](gold, options) for gold in golds]
    indexes = sorted({index for match in matches for index in match})
    is_valid = all(matches) and all(0 <= index < len(options.texts) for index in indexes)
    return tuple(indexes) if is_valid else ()


class AnswerKey(NamedTuple):
    """A row's gold answers, and the options that they refer to."""

    location: str
    golds: list[str]
    options: OptionSet


def resolve_answer_keys(
    keys: Sequence[AnswerKey], answer_is: str | None, notes: list[str]
) -> list[tuple[int, ...]]:
    """Return the indexes of the correct options for each of `keys`.

    The answer format is `answer_is` if that names one, and otherwise the format that fits every row. An
    assumption about the first index is appended to `notes`. Raise InputError if no format fits, or if two
    formats fit and disagree.
    """
    indexes_by_format = {
        answer_format: [match_options(key.golds, key.options, answer_format) for key in keys]
        for answer_format in ([answer_is] if answer_is and answer_is in ANSWER_FORMATS else ANSWER_FORMATS)
    }
    valid_formats = [answer_format for answer_format, indexes in indexes_by_format.items() if all(indexes)]
    if "letter" in valid_formats:  # If the options have numeric labels, the labels define the numbering.
        valid_formats = [name for name in valid_formats if not name.startswith("index")]
    if valid_formats == ["index_from_0", "index_from_1"]:
        first_index = int(keys[0].options.numbered_from_one)
        valid_formats = [valid_formats[first_index]]
        notes.append(
            f"The answers are read as option indexes that start at {first_index}. "
            f'If they start at {1 - first_index}, set answer_is = "index_from_{1 - first_index}".'
        )
    for row, key in enumerate(keys):
        if len({indexes_by_format[answer_format][row] for answer_format in valid_formats}) > 1:
            raise InputError(
                f"{key.location}: the answer {format_quoted_list(key.golds)} is ambiguous, because it could "
                f"refer to different options. Set answer_is = {' or '.join(map(json.dumps, valid_formats))}."
            )
    if len(indexes_by_format) > 1:  # A file may mix letters and texts. Unlike numbers, they are unambiguous.
        pairs = zip(indexes_by_format["letter"], indexes_by_format["text"], strict=True)
        indexes_by_format["mixed"] = [by_letter or by_text for by_letter, by_text in pairs]
    if valid_formats:
        best = indexes_by_format[valid_formats[0]]
    else:
        best = max(indexes_by_format.values(), key=lambda indexes: sum(map(bool, indexes)))
    if not all(best):
        key = keys[best.index(())]
        raise InputError(
            f"{key.location}: the answer {format_quoted_list(key.golds)} matches none of the options "
            f"({format_quoted_list(key.options.texts, 5)}) in the format of the other rows. Write the "
            'letter, or set columns = { options = "" } to send the questions without options.'
        )
    return best
