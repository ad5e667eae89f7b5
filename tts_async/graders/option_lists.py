"""The labels of the options that a phrase chooses. A list of options is read whole or not at all."""

import re
from collections.abc import Iterator
from itertools import islice

from tts_async.graders.languages import NEGATION, join_patterns

OPTION_NOUN = f"(?i:{join_patterns('option_nouns')})"
_CONJUNCTION = join_patterns("conjunctions")
_DISJUNCTION = join_patterns("disjunctions")
_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|\\boxed|\\q?quad|\\[][(){}, ;]|[*${}`\"“”~]|(?<!\w)'|'(?!\w)")
_PREFIX = re.compile(rf"^(?:(?i:the|both|only|la|die|a(?= letra| opção)) )?(?:{OPTION_NOUN}:? ?)?")
_SEPARATOR = rf"(?: ?[,;&+、] ?(?:{_CONJUNCTION} ?)?| ?{_CONJUNCTION} ?| ?)(?:{OPTION_NOUN} ?)?"
# A list of nothing but labels, such as `(A) and (C)`.
LABEL_LIST = rf"[(\[]?[A-Z][)\]]?(?:{_SEPARATOR}[(\[]?[A-Z](?![a-z])[)\]]?)*+"
# What may follow a whole list: punctuation, "only", "are correct", or an explanation.
_LIST_ENDING = (
    rf"(?: ?{OPTION_NOUN}| only)?(?: (?:is|are)(?: the| both| all)? (?:correct|right|true|best)\b"
    r"(?![a-z ]* (?:if|unless)\b)[a-z ]*)?"
    r"(?:[ ,;.!]*$|[.:] |,? (?:because|since|as)\b| [-–—] | \((?![A-Z]\)))"
)
_WHOLE_LIST = re.compile(rf"({LABEL_LIST}){_LIST_ENDING}")
_LOWERCASE_LIST = re.compile(r"[(\[]?[a-z](?:\)?(?: ?, ?(?:and )?| and )\(?[a-z])*[)\]]?\.?")
# A label before its option's text, as in `B) iron` or `B iron`. "A" and "I" before a word are words.
_LEADING_LABEL = re.compile(
    r"[(\[]([A-Za-z])[)\]]|\(?([A-Za-z])\)|\(?([A-Z])(?:[.:](?!\d{3})|,(?= (?:[a-z\d]|[A-Z][a-z]))"
    r"|、| (?=is\b|\(|[-–—] ))"
    r"|([B-HJ-Z]) (?=[a-z]{2})"
)
# A label in the rest of the phrase: in brackets, after a separator, or at its end.
_FURTHER_LABEL = re.compile(
    rf"(?:^|[,;] ?| ){OPTION_NOUN}? ?(?:\(([A-Z])\)|([A-Z])\)|([A-Z])[.:] (?![A-Z][a-z]* [a-z]))"
    rf"|(?:^|[,;] ?|(?<![a-z]){_CONJUNCTION} ?)(?:{OPTION_NOUN} )?([A-Z])(?:[.:,] |\.?$)"
)
_ALTERNATIVE = re.compile(
    rf"(?:(?<![a-z]){_DISJUNCTION}|(?<=^[A-Z])/|(?<=^[A-Z] )/) ?(?:maybe |perhaps |possibly )?"
    rf"(?:{OPTION_NOUN} ?)?\(?[A-Z](?![A-Za-z])"
)
_EXPLANATION = re.compile(r",? (?:because|since)\b|\. (?=[A-Z][a-z]+ [a-z]+ [a-z]+ )")
# A label at the end of a phrase, such as `(B)` or `option B`.
_TRAILING_LABEL = re.compile(rf"(?:\((?:{OPTION_NOUN} )?([A-Z])\)|{OPTION_NOUN} \(?([A-Z])\)?)\.?$")
# What follows a label that the reply rejects or only considers, as in `B is wrong`.
_REJECTION = re.compile(
    r"[ ,(]*(?:(?:which |that )?(?:is|are|was|would|could|can|does|seems|looks|might|may)\w*\b"
    r"(?:n't|(?<=not)|[a-z ]{0,12}\b(?:not|wrong|incorrect|false|invalid|out|tempting))"
    r"|(?:but|however|wait|no,|if|unless|fails?|wrong|incorrect)\b)"
)
# Any predicate of a label but unconditional approval, as in `B is a distractor`.
_OTHER_PREDICATE = re.compile(
    r"is (?!(?:\w+ ){0,3}(?:correct|right|true|best|answer|only|closest|most)\b"
    r"(?!.*\b(?:if|unless)\b))"
)
# A position at which the text of an option may end.
_TEXT_END = re.compile(rf"[,;.](?= )| (?:because|since|is the|{_CONJUNCTION} \(?[A-Z][).:])|\)?\.?$|$")
ANY_LABEL = re.compile(r"(?<![A-Za-z\\])(?:[B-HJ]|A(?! [a-z]{3})|I(?![ ']))(?![A-Za-z])")


def strip_markup(phrase: str) -> str:
    """Return `phrase` without LaTeX, Markdown, quotes or a leading word such as "option"."""
    plain_text = " ".join(_MARKUP.sub(" ", phrase).split())
    return _PREFIX.sub("", re.sub(r"(?<=[(\[]) | (?=[)\],])", "", plain_text), count=1)


def parse_label_list(phrase: str) -> str | None:
    """Return the sorted letters in `phrase`, a result of `strip_markup`, if it has only labels, or None."""
    if _LOWERCASE_LIST.fullmatch(phrase):
        return _join_letters(re.findall(r"\b[a-z]\b", phrase))
    match = _WHOLE_LIST.match(phrase)
    if match is None or _REJECTION.match(phrase, match.end(1)):
        return None
    # After `B.` comes an option's text, which may be followed by other options.
    if len(match[1].strip("([])")) == 1 and match.end() < len(phrase) and not _EXPLANATION.search(match[0]):
        return None
    words = re.findall("[A-Z]+(?![a-z])", re.sub(OPTION_NOUN, "", match[1]))
    # Adjacent letters must be in alphabetical order, so `AC` is two labels and `DNA` is a word.
    return _join_letters(words) if all(list(word) == sorted(set(word)) for word in words) else None


def parse_labelled_options(phrase: str) -> str | None:
    """Return the sorted letters in a `phrase` such as `B) iron, C) zinc` or `iron (B)`, or None.

    Return None if `phrase` rejects its label, offers an alternative, or goes on to discuss another label.
    """
    if phrase[1:2] != ".":  # The full stop in `B. Iron is a metal` does not start an explanation.
        phrase = _EXPLANATION.split(phrase, maxsplit=1)[0]
    if _ALTERNATIVE.search(phrase):
        return None
    if leading := _LEADING_LABEL.match(phrase):
        rest = phrase[leading.end() :].strip()
        is_sentence = leading[0].endswith((" ", ","))
        if _REJECTION.match(rest) or (is_sentence and _is_discussion(rest)):
            return None
        labels = [leading[leading.lastindex or 0]]  # Each alternative of the pattern has its own group.
        if not rest.startswith("not "):  # As in `B, not A`.
            labels += map("".join, _FURTHER_LABEL.findall(rest))
        return _join_letters(labels)
    trailing = _TRAILING_LABEL.search(phrase)
    if trailing is None or NEGATION.search(phrase) or re.search(r"\b(?:or|but|than)\b", phrase):
        return None
    return _join_letters([trailing[1] or trailing[2], *re.findall(r"(?<!\w)\(([A-Z])\)", phrase)])


def iter_label_texts(phrase: str, label: str) -> Iterator[str]:
    """Yield each part of `phrase` that may be the text of `label`, as in `B) iron` or `iron (B)`."""
    label_pattern = rf"(?<!\w)(?:{label}|{label.lower()}(?=[)\]]))(?:[)\].:,、]+ ?| )(?:[-–—] )?"
    if leading := re.search(label_pattern, phrase):
        rest = phrase[leading.end() :]
        for end in islice(_TEXT_END.finditer(rest), 20):
            yield rest[: end.start()]
            yield rest[: end.start()].removeprefix("(")
    if trailing := _TRAILING_LABEL.search(phrase):
        yield phrase[: trailing.start()].rstrip(", ")


def _is_discussion(rest: str) -> bool:
    """Return whether `rest`, the sentence after a label, may do anything other than choose that label."""
    if rest.startswith("not "):  # As in `B, not A`.
        return False
    is_option_text = not rest[:1].islower()  # As in `B (It does not change)`.
    return bool(
        ANY_LABEL.search(rest)
        or _OTHER_PREDICATE.match(rest)
        or (not is_option_text and NEGATION.search(rest))
    )


def _join_letters(labels: list[str]) -> str:
    return "".join(sorted(set("".join(labels).upper())))
