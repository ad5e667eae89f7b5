"""Answers that a reply states in words, without a box or a tag."""

import re
from collections.abc import Iterator

from tts_async.graders.languages import LANGUAGES, join_patterns, to_half_width, to_lowercase
from tts_async.graders.layout import strip_delimiters

MAX_STATEMENT_LENGTH = 400
_NUMBER = r"-?\d[\d,]*+(?:\.\d++)?+(?:/\d++)?+"
# What follows each noun of `LANGUAGES` if it introduces a value: a verb, a colon, a dash or a bracket.
_CONNECTORS = {
    noun: re.compile(
        rf"\**(?: \([^\n()]{{1,40}}\))?(?:{language.verbs or '(?!)'}|\**\s?:|】| [–—] "
        r"| - (?=\W?[a-z]\b)|\.\*\*(?<=\*\*answer\.\*\*))"
    )
    for language in LANGUAGES.values()
    for noun in language.nouns
}
# These all start with a literal, which makes the search fast. The last two belong to no language.
_MARKER = re.compile("|".join([*sorted(_CONNECTORS, key=len, reverse=True), "####", "\na:"]))
_HEADING = re.compile(r"^[#* ]{0,9}(?:final )?answer[* ]{0,9}$", re.MULTILINE)
_OTHER_CONNECTORS = {
    "####": re.compile(r"(?<![^\n]####) ?(?=-?\$?-?\d[\d,.]*+[ \r]*+$)", re.MULTILINE),
    "\na:": re.compile(r"(?= \W?\d[^\n]{0,40}\s*+\Z)"),  # The last line of GSM8K's model solutions.
}
_JSON_VALUE = re.compile(
    r'"\s{0,9}:\s{0,9}(?:"((?:[^"\\]|\\.){1,400}+)"|(-?\d[\d.]{0,99}+|\[[^][]{1,400}+\])(?=\s*+[,}]))'
)
# Punctuation and adverbs between "the answer is" and the value.
_FILLER = re.compile(
    r"(?:[\s:]|\*\*(?=\s)"
    r"|(?:indeed|therefore|thus|simply|still|actually|then|approximately|exactly)\b,?"
    r"|I (?:think|believe) (?:that )?it(?: is|'s)\b)*+"
)
# Follows "the answer is" in a comment on the answer, as in "The answer is correct".
_REMARK = re.compile(
    r"(?:(?:in)?correct|wrong|right|not|as follows|given|based|obtained|(?:un)?clear"
    r"|unique|consistent|reasonable|verified|confirmed)\b"
)
_DOUBT = r"(?:(?:n't|not|might|may) (?:think|believe|say)|doubt|not true)(?: that)?"
# Precedes an answer that is only supposed, doubted, quoted or discussed.
_MENTION = re.compile(
    r"\b(?:this|previous|original|other|both|candidate|wrong|incorrect"
    r"|(?:if|whether|suppose|assume|verify(?:ing)?|check(?:ing)?) (?:the|our|my)) $"
    rf"|{_DOUBT} the (?:\w+ )?$"
)
# Precedes a number at the end of a reply that is excluded or is only a bound, as in `It cannot be 12`.
_NOT_RESULT = re.compile(
    rf"(?:{join_patterns('modifiers')}|(?:not|n't|never) be|[<>!]=|{_DOUBT} [a-z ]+)[ *]*$", re.IGNORECASE
)
# The end of a reply that replaces its stated answer, such as `Wait, no, it's 13.`
_CLOSING_CORRECTION = re.compile(
    r"\b(?i:wait|actually|sorry|oops|however|in fact|on reflection|no)\b[,.!]? "
    r"(?:(?i:it(?: is|'s| should be| must be)) |(?<=, ))"
    rf"[*$(]*({_NUMBER}|[A-J])[*$)]*(?: is (?:right|correct))?[.!]?\s*\Z"
)
# Text up to a line break or a sentence's full stop, except those inside maths delimiters.
_SENTENCE = re.compile(r"(?:\$\$[^$]++\$\$|\\\[(?s:.)*?\\\]|\$[^$\n]++\$(?!\d)|[^\n.]|\.(?![\s*]|$))*+")
# Lines that form one answer: two or more items with a bullet or an option's label, or lone letters.
_LIST_LINES = re.compile(
    r"(?:(?:[-*•] ++|(?=\**\(?[A-Z][).] ))[^\n]++(?:\n++ *+|\Z)){2,}+|(?:[A-Z] *+(?:\n++|\Z)){2,}+"
)
# A line of several options whose labels end in full stops, which therefore do not end the sentence.
_OPTIONS_LINE = re.compile(r"\**[A-Z]\. (?:[^\n.]|\.\d)*[ ,;*][A-Z]\. [^\n]*+")
_BULLET = re.compile(r"^ *[-*•] +")
# The start of a remark after a value, such as ", because" or " (rounded".
_EXPLANATION = re.compile(
    r"(?<=[\d$*]),? (?:(?:because|since|not|as (?:shown|required|expected))\b|\((?:see|as|rounded) )"
    r"|(?<=[\d$*]), which\b(?! is -?[\d,.]+$)(?!.*(?:\b(?:not|wrong|incorrect|impossible|contradict)|n't))"
)
# Decoration after a value: a closing tag, a language's suffix, emoji, or an exclamation mark.
_DECORATION = re.compile(
    rf"(?: ?(?:</?[a-z_]{{2,20}}>|{join_patterns('suffixes')}"
    r"|[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff])){1,9}$"
)
_EXCLAMATION = re.compile(r"(\$?-?[\d,.]+%?|[^\W\d_]{2,}|[A-Z])!+")
_QUOTED = re.compile(r"""["“'‘]([^"“”]+?)\.?["”'’]""")  # noqa: RUF001
_ARITHMETIC_BEFORE_RESULT = re.compile(rf"(?:[-+*/×x^()\d\s.,=]|\\times|\\cdot)+(?:=|which is)\s*({_NUMBER})")
_BOLD = re.compile(r"^\*\*|\*\*(?![\w(]| [\d(])")  # Any other `**` is the power operator.
# A result at the end of the text: after "=" or a verb, alone on a line, in bold, or in maths delimiters.
_CLOSING_RESULT = re.compile(
    r"(?:=|\n|\b(?:is|are|was|were|has|have|had|equals|gives(?: us)?|get|be|results in|yields)"
    r"(?: (?:equal to|indeed|exactly|approximately))?\b:?)\s*+"
    rf"(?P<plain>\\?\$?{_NUMBER}(?:\\?%)?)(?: (?!or\b|\w+illion|thousand)[a-z]++){{0,2}}$"
    r"|\*\*(?P<bold>[^*\n]*\d[^*\n]*)\*\*$|\$(?P<dollars>[^$]++)\$\$?$"
    r"|\\[(\[](?P<display>[^\n]+|\n[^\n]+\n)\\[)\]]$"
)
# A last sentence that draws a conclusion and contains exactly one number.
_CONCLUSION = re.compile(
    rf"(?:^|\. )(?:So|Therefore|Thus|Hence)\b(?:(?! (?:can)?not | than | least | most )[A-Za-z, ])* \**"
    rf"(?P<plain>\\?\$?{_NUMBER}(?:\\?%)?)\**(?: (?!or |\w+illion)[a-z]{{2,}}+)*+\Z",
    re.MULTILINE,
)
_SIGN_OFF = re.compile(r"\s(?:(?:Please )?[Ll]et me know|(?:I h|H)ope (?:this|that)|Feel free)[^\n\d]*+\Z")


def iter_statements(text: str, *, is_complete: bool) -> Iterator[tuple[int, str]]:
    """Yield the offset and value of each answer that `text` states in words, from last to first.

    Unless `is_complete`, a statement that reaches the end of `text` is skipped as possibly truncated.
    """
    # With a leading newline, the first line is like any other. The offsets are therefore reduced by 1.
    text = "\n" + to_half_width(text)
    lowercase = to_lowercase(text)
    for marker in reversed(list(_MARKER.finditer(lowercase))):
        start, end = marker.span()
        if marker[0] == "answer" and (field := _JSON_VALUE.match(text, end)):
            yield start - 1, (field[1] or field[2].replace('"', "")).replace("\\\\", "\\")
            continue
        value_start = _find_value_start(lowercase, marker)
        if value_start is None or _MENTION.search(lowercase, max(0, start - 35), start):
            continue
        value = _read_value(text, value_start, is_complete=is_complete)
        if not value or _REMARK.match(value) or value.endswith((":", "?", "{}")):
            continue
        if is_complete and (correction := _CLOSING_CORRECTION.search(text, max(value_start, len(text) - 60))):
            yield correction.start() - 1, correction[1]
        yield start - 1, value


def _find_value_start(text: str, marker: re.Match[str]) -> int | None:
    """Return the offset in the lowercase `text` of the value that `marker` introduces, or None."""
    start, end = marker.span()
    pattern = _CONNECTORS.get(marker[0]) or _OTHER_CONNECTORS[marker[0]]
    if connector := pattern.match(text, end):
        return connector.end()
    # The word "answer" may also be a heading on its own line.
    heading = _HEADING.search(text, max(0, start - 15), end + 10) if marker[0] == "answer" else None
    return heading.end() if heading and heading.start() <= start < heading.end() else None


def _read_value(text: str, start: int, *, is_complete: bool) -> str | None:
    """Return the value in the sentence or list at the offset `start` of `text`, or None if it is cut off."""
    following_text = text[start : start + MAX_STATEMENT_LENGTH]
    remainder = _FILLER.sub("", following_text, count=1)
    starts_line = "\n" in following_text[: len(following_text) - len(remainder)]
    lines = _LIST_LINES.match(remainder)
    if lines and not starts_line and len(lines[0].split()[0]) > 1:
        lines = None  # Later lines discuss the other options.
    sentence = lines or _OPTIONS_LINE.match(remainder) or _SENTENCE.match(remainder)
    assert sentence is not None
    # After a digit, a final full stop may be a decimal point.
    unread = remainder[sentence.end() :]
    reaches_end = not unread or (unread == "." and sentence[0][-1:].isdigit())
    if reaches_end and (not is_complete or len(following_text) == MAX_STATEMENT_LENGTH):
        return None
    phrase = sentence[0]
    if lines:
        phrase = ", ".join(_BULLET.sub("", line).strip() for line in phrase.splitlines() if line.strip())
    return _extract_value(_strip_decoration(phrase))


def _strip_decoration(phrase: str) -> str:
    """Return `phrase` without bold marks, a trailing `_DECORATION`, exclamation marks or enclosing quotes."""
    if _BOLD.search(phrase):
        phrase = phrase.replace("**", "")
    phrase = _DECORATION.sub("", phrase.strip())
    decorated = _EXCLAMATION.fullmatch(phrase) or _QUOTED.fullmatch(phrase)
    return decorated[1] if decorated else phrase


def find_closing_result(text: str, *, is_finished: bool) -> str | None:
    """Return the result at the end of `text`, or None.

    Unless `is_finished`, a plain number counts only if a full stop follows it.
    """
    # A short single line with a digit and no words is itself the result.
    if len(text) < 40 and re.search(r"\d", text) and not re.search(r"(?<![\\a-z])[A-Za-z]{2}|\n", text):
        return _extract_value(text)
    tail = _SIGN_OFF.sub("", text[-MAX_STATEMENT_LENGTH:]).rstrip()
    closing = _CLOSING_RESULT.search(tail.removesuffix(".")) or _CONCLUSION.search(tail.removesuffix("."))
    if closing is None or (closing["plain"] and not is_finished and not tail.endswith(".")):
        return None
    if closing["plain"] and _NOT_RESULT.search(tail[: closing.start("plain")][-60:]):
        return None
    if re.search(r"\n\d+\.\Z", tail):  # The number of a list's next item.
        return None
    return _extract_value(closing[closing.lastgroup or 0])


def _extract_value(phrase: str) -> str:
    """Return the value in `phrase`, without delimiters, a trailing explanation or preceding arithmetic."""
    phrase = strip_delimiters(_EXPLANATION.split(phrase, maxsplit=1)[0])
    calculation = _ARITHMETIC_BEFORE_RESULT.fullmatch(phrase)
    return calculation[1] if calculation and not phrase.startswith("x") else phrase
