"""The `choice` grader for multiple-choice questions, and `auto`, which selects a grader per problem."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import islice

from tts_async.datasets.multiple_choice import OPTION_LETTERS, parse_lettered_options
from tts_async.datasets.problem import Problem
from tts_async.graders.final_answer import clean_reply, extract_final_answer, iter_marked_answers
from tts_async.graders.grader import Grader
from tts_async.graders.languages import NEGATION, join_patterns, to_half_width
from tts_async.graders.layout import normalize_layout
from tts_async.graders.math import Math
from tts_async.graders.notation import MAX_FORMULA_LENGTH, TEXT_COMMAND
from tts_async.graders.option_lists import (
    ANY_LABEL,
    OPTION_NOUN,
    iter_label_texts,
    parse_label_list,
    parse_labelled_options,
    strip_markup,
)
from tts_async.graders.statements import iter_statements

_LABELS = r"\**\(?[A-Z]\)?\**(?:(?:, |,? and |,? or |/)\**\(?[A-Z]\)?\**){0,9}+"
# An explicit choice, such as "The correct option is B", "I choose B" or "B is the correct answer".
_EXPLICIT_CHOICE = re.compile(
    rf"(?i:{join_patterns('choices')})[*:\s]*+(?P<after>(?:(?!\. [A-Z]\w+ )[^\n<]){{1,200}})"
    rf"|{OPTION_NOUN} (?P<before>{_LABELS})(?: \([^\n()]{{1,80}}\))? (?:is|are) the (?:correct|right|best)\b"
    rf"|(?<!\w)(?P<bare>{_LABELS}) (?:is|are) the (?:correct|right|best) (?:answer|option|choice)"
)
# "Option B is correct". This is weak evidence: after its answer, a reply may say it about any option.
_APPROVAL = re.compile(
    rf"{OPTION_NOUN} ({_LABELS})(?: \([^\n()]{{1,80}}\))? (?:is|are) (?:also |both )?(?:correct|right|best)\b"
    r"(?! (?:only )?(?:if|when|unless)\b)"
)
# A signed integer, decimal, `a/b` or `\frac{a}{b}`.
_RATIONAL = re.compile(
    r"(-?)(?:(\d{1,30}(?:\.\d{1,30}|/[1-9]\d{0,30})?)|\\frac\{(\d{1,30})\}\{([1-9]\d{0,30})\})"
)
_LABELLED_LINE = re.compile(r"^[-*#> ]*+\(?[A-Z][).:] ", re.MULTILINE)
_WORD = re.compile(r"\w+(?:[./]\w+)*")  # A decimal or a fraction is one word.
_MAX_ADDED_WORDS = 2  # With more words around an option's text, a phrase is a remark about that option.
_WEAKEST_OFFSET = -2  # Below the offset of any statement, which is at least -1.
_TAIL_LENGTH = 2000  # Only this many final characters are searched for `_EXPLICIT_CHOICE` and `_APPROVAL`.


class Choice(Grader):
    """A grader that accepts a reply if the letters it chooses are exactly those of the gold answer."""

    def __init__(self, options: Sequence[str] = ()) -> None:
        self._options = dict(zip(OPTION_LETTERS, options, strict=False))  # By letter.

    def for_problem(self, problem: Problem) -> Choice:
        return Choice(problem.choices or _parse_options(problem))

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        """Return the chosen letters in alphabetical order, or else any other final answer in `text`.

        The last claim decides. An earlier one counts only if no later one names or rejects an option.
        """
        text, is_complete = to_half_width(clean_reply(text)), finish_reason != "length"
        for offset, phrase in sorted(_iter_claims(text, is_complete=is_complete), reverse=True):
            if labelled := self._find_mislabelled_text(phrase, text[offset:].partition("\n")[0]):
                return labelled
            if letters := self.parse_letters(phrase):
                return letters
            if self._discusses_option(phrase):
                return phrase
        final = extract_final_answer(text, finish_reason)
        phrases = [final or "", *(_iter_bare_choices(text.strip()) if is_complete else ())]
        return next(filter(None, map(self.parse_letters, phrases)), final)

    def canonical(self, final: str) -> str:
        # `extract` has already replaced any text that names an option, and only it knows the options.
        labels = parse_label_list(strip_markup(final)) if len(final) <= MAX_FORMULA_LENGTH else None
        return labels or normalize_layout(final)

    def is_correct(self, final: str, problem: Problem) -> bool:
        parse_letters = self.for_problem(problem).parse_letters
        if not (gold_letters := set(filter(None, map(parse_letters, problem.golds)))):
            raise ValueError(f"The gold answer {problem.gold!r} is neither a letter nor one of the options.")
        return parse_letters(final) in gold_letters

    @cached_property
    def _plain_options(self) -> dict[str, str]:
        return {letter: strip_markup(option) for letter, option in self._options.items()}

    @cached_property
    def _letters_by_text(self) -> dict[str, str]:
        """The letter of each normalised option text. A duplicated option maps to its first letter."""
        return {_normalize_option(option): letter for letter, option in reversed(self._options.items())}

    def parse_letters(self, phrase: str) -> str | None:
        """Return the sorted letters of the options that `phrase` names by label, text or value, or None."""
        if not phrase or len(phrase) > MAX_FORMULA_LENGTH:
            return None
        plain_text = strip_markup(to_half_width(phrase))
        # Bare letters are always labels. Otherwise an option's text, such as `E. coli`, takes priority.
        if labels := self._keep_valid(parse_label_list(plain_text)):
            return labels
        normalized = _normalize_option(phrase)
        if letter := self._letters_by_text.get(normalized):
            return letter
        if labels := self._keep_valid(parse_labelled_options(self._mask_option_texts(plain_text))):
            return None if any(self._is_mislabelled(plain_text, label) for label in labels) else labels
        return self._find_letter_by_value(normalized)

    def _discusses_option(self, phrase: str) -> bool:
        """Return whether `phrase`, which chooses no option, still rejects, mentions or mislabels one."""
        is_formula = re.search(r"[\\=^]", phrase)  # Its capital letters may be variables.
        if NEGATION.search(phrase) or (ANY_LABEL.search(phrase) and not is_formula):
            return True
        plain_text = strip_markup(phrase[:MAX_FORMULA_LENGTH])
        return any(self._is_mislabelled(plain_text, label) for label in set(ANY_LABEL.findall(plain_text)))

    def _find_mislabelled_text(self, label: str, line: str) -> str | None:
        """Return the end of `line`, such as `B. zinc`, if only another option's text follows `label` there.

        A statement ends at the full stop, so `label` is all that it contains.
        """
        text = strip_markup(line[:MAX_FORMULA_LENGTH]).partition(f"{label}. ")[2] if len(label) == 1 else ""
        letters = self._find_named_options(text, label) if text else set()
        return f"{label}. {text}" if letters and label not in letters else None

    def _is_mislabelled(self, plain_text: str, label: str) -> bool:
        """Return whether `plain_text` pairs `label` with the text of another option, and not with its own."""
        texts = set(iter_label_texts(plain_text, label))
        letters = {letter for text in texts for letter in self._find_named_options(text, label)}
        return bool(letters) and label not in letters

    def _find_named_options(self, text: str, label: str) -> set[str]:
        """Return the letters of the options that `text`, which belongs to `label`, repeats or rewords."""
        normalized, own_option = _normalize_option(text), self._plain_options.get(label, "")
        return {
            letter
            for letter, option in self._plain_options.items()
            if _normalize_option(option) == normalized or _rewords_option(text, option, own_option)
        }

    def _keep_valid(self, labels: str | None) -> str | None:
        """Return the sorted `labels`, or None if one of them is beyond the last option."""
        is_beyond_last = labels and self._options and labels[-1] not in self._options
        return None if is_beyond_last else labels

    def _mask_option_texts(self, plain_text: str) -> str:
        """Return `plain_text` without the option texts that follow their labels, as in `D) Both A and C`."""
        for letter, option in self._options.items():
            if letter in plain_text and (text := strip_markup(option).removesuffix(".")):
                for suffix in (f" ({text})", f") {text}", f". {text}", f": {text}", f" - {text}"):
                    plain_text = plain_text.replace(letter + suffix, f"{letter}) text")
        return plain_text

    def _find_letter_by_value(self, normalized: str) -> str | None:
        """Return the letter of the only option that equals the number `normalized`, as `1/2` equals 0.5."""
        if (value := _parse_rational(normalized)) is None:
            return None
        matching_letters = [
            letter for text, letter in self._letters_by_text.items() if _parse_rational(text) == value
        ]
        return matching_letters[0] if len(matching_letters) == 1 else None


class Auto(Math):
    """A grader that applies `choice` to multiple-choice problems and `math` to all others."""

    def for_problem(self, problem: Problem) -> Grader:
        return Choice().for_problem(problem) if problem.is_multiple_choice else super().for_problem(problem)

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        """Return the final answer. If the gold answer is an option's value, a letter becomes its option."""
        final = super().extract(text, finish_reason)
        if self._problem and (options := _find_value_options(self._problem.question, self._problem.gold)):
            letter = Choice(options).extract(text, finish_reason)
            return dict(zip(OPTION_LETTERS, options, strict=False)).get(letter or "", final)
        return final

    def canonical(self, final: str) -> str:
        is_label_list = final.isupper() and parse_label_list(final) == final
        return final if is_label_list else super().canonical(final)

    def is_correct(self, final: str, problem: Problem) -> bool:
        if problem.is_multiple_choice:
            return Choice().is_correct(final, problem)
        return super().is_correct(final, problem)


def _parse_options(problem: Problem) -> tuple[str, ...]:
    """Return the options in the question of `problem`, or none if they do not include its gold letter."""
    options = tuple(option.partition("\n")[0] for option in parse_lettered_options(problem.question))
    gold_letters = parse_label_list(strip_markup(problem.gold or ""))
    lacks_gold = gold_letters and OPTION_LETTERS.index(gold_letters[-1]) >= len(options)
    return () if lacks_gold else options


@lru_cache(maxsize=64)
def _find_value_options(question: str, gold: str | None) -> tuple[str, ...]:
    """Return the options in `question` if `gold` is the text of one of them."""
    if not gold or gold not in question:
        return ()
    options = _parse_options(Problem("", "", question))
    return options if _normalize_option(gold) in map(_normalize_option, options) else ()


def _iter_claims(text: str, *, is_complete: bool) -> Iterator[tuple[int, str]]:
    """Yield the offset and text of each phrase that `text` presents as its answer.

    The caller tries the highest offset first. The matches of `_APPROVAL` form one weak claim, which any other
    claim outranks.
    """
    yield from iter_marked_answers(text)
    yield from islice(iter_statements(text, is_complete=is_complete), 5)  # The last five.
    for match in _EXPLICIT_CHOICE.finditer(text, max(0, len(text) - _TAIL_LENGTH)):
        if is_complete or match.end() < len(text):
            yield match.start(), match["after"] or match["before"] or match["bare"]
    if approved := _APPROVAL.findall(text, max(0, len(text) - _TAIL_LENGTH)):
        yield _WEAKEST_OFFSET, ", ".join(approved)


def _iter_bare_choices(text: str) -> Iterator[str]:
    """Yield the last and first lines of `text`, which may be a choice without any statement.

    If `text` lists several options, yield only a very short last paragraph.
    """
    if text.endswith(":"):
        return
    if len(set(_LABELLED_LINE.findall(text))) < 2:
        yield text.rpartition("\n")[2]
        yield text.partition("\n")[0]
    elif len(last_paragraph := text.rpartition("\n\n")[2]) < 10:
        yield last_paragraph


def _rewords_option(text: str, option: str, own_option: str) -> bool:
    """Return whether `text` is `option` with a few more words, as `zinc metal` is for `Zinc`.

    It is not if it negates `option`, or has a word that distinguishes `own_option` from `option`.
    """
    words, option_words, own_words = map(_split_words, (text, option, own_option))
    added_words = words - option_words
    if not option_words <= words or len(added_words) > _MAX_ADDED_WORDS:
        return False
    # A formula or a number can contain another one and still differ from it.
    is_prose = "\\" not in text and re.search(r"[^\W\d_]{3}", option) is not None
    is_distinct = option_words != own_words and added_words.isdisjoint(own_words)
    return is_prose and is_distinct and not NEGATION.search(text)


@lru_cache(maxsize=64)
def _split_words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.casefold()))


@lru_cache(maxsize=64)
def _normalize_option(option: str) -> str:
    normalized = normalize_layout(TEXT_COMMAND.sub(r"\1", option))
    # Case distinguishes variables, but not words.
    return normalized.casefold() if re.search("[A-Za-z]{3}", normalized) else normalized


def _parse_rational(text: str) -> Fraction | None:
    if (match := _RATIONAL.fullmatch(text)) is None:
        return None
    sign, plain_number, numerator, denominator = match.groups()
    return Fraction(sign + (plain_number or f"{numerator}/{denominator}"))
