# ruff: noqa: RUF001
"""The words with which replies state their answers. To support another language, add a row."""

import re
from typing import NamedTuple


class Language(NamedTuple):
    """One language's answer markers. Every field is a regular expression for lowercase text, except `nouns`.

    Full-width punctuation is converted to ASCII before these are applied.
    """

    nouns: tuple[str, ...]  # The words for "answer". A colon or a dash after one always introduces a value.
    verbs: str = ""  # What else may stand between a noun and the value.
    suffixes: str = ""  # What may follow the value without being part of it.
    choices: str = ""  # Other phrases that introduce the letter of an option.
    option_nouns: str = ""
    conjunctions: str = ""
    disjunctions: str = ""
    negations: str = ""
    modifiers: str = ""  # Words next to a number that change its value or make it a bound.
    predicates: str = ""  # Words that can precede the number in a sentence that states it, as in "It is 5".
    orderings: str = ""  # Phrases with which a question asks for a list in a particular order.
    units: str = ""  # Units and counters that Pint does not know, and that a question need not mention.
    ratios: str = ""  # Words with which a question asks for a ratio.
    codes: str = ""  # Words for a string of digits whose leading zeros matter.
    amounts: str = ""  # Phrases with which a question asks for a number, even if it mentions a code.


LANGUAGES = {
    "English": Language(
        nouns=("answer", "answers", "final result"),
        verbs=r"(?: (?:to|for|of) [^\n.:]{1,60}?| here| then)? "
        r"(?:is|are|(?:must|has to) be|(?:would|will|should) be(?=[*\s]{0,4}:| \W{0,3}[a-j]\b(?! ?[\w=])))\b",
        choices=r"(?:correct|right|best|closest|matching|most \w+) (?:option|choice|letter|statement|one)s?"
        r"(?: [^\n.:]{1,60}?)?(?: is| are| would be| must be|\**:)"
        r"|\b(?:i|we)(?: would| will|'ll|'d)? (?:choose|select|pick|go with)",
        option_nouns="(?:option|choice|letter|statement)s?",
        conjunctions="and",
        disjunctions="or|and/or",
        negations=r"\b(?:not|cannot|none|nor|neither|except|wrong|incorrect|false|invalid)\b|n't",
        modifiers=r"\b(?:(?:less|more|greater|fewer) th[ae]n|at (?:least|most)|under|over|above|below"
        r"|exceeds?|besides|never|reject\w*|doubled|halved|raised to|divided by|choose|bn|in base"
        r"|(?:square|cube|root|reciprocal|inverse|opposite|half|third|quarter) of"
        r"|(?:root|point) (?:one|two|three|four|five|six|seven|eight|nine))\b",
        orderings=r"(?:creasing|scending|alphabetical|chronological|\bthat|\bthis|\bin the|\bwhat|\bin) order"
        r"(?! to| for)|ordered (?:pair|triple|\S*uple)|\b(?:sort|arrange|rank(?= the )|respectively)\b"
        r"|from (?:least|\w+est) to (?:least|most|\w+est)|(?:least|smallest|greatest|largest) to \w+st"
        r"|\b(?:first|next) \w+ (?:terms|numbers)|\b(?:program|code) (?:print|output|return)",
        predicates=r"is|are|was|were|be|been|has|have|had|equals?|to|of|for|in|at|by|on|exactly|only|about"
        r"|approximately|(?:get|need|make|take|cost|give|earn|spend|pay|total)s?"
        r"|got|made|took|gave|paid|bought|sold|ate|lost|won|ran|left",
        units="people|person|item|piece|time|way|total|old|yuan|yen|rupee",
        ratios=r"\b(?:ratios?|proportions?|odds|scale)\b",
        codes=r"\b(?:(?-i:PIN|ID)|(?:pass|post)?code|password|(?:bit|binary|digit) string"
        r"|(?:lock|safe)(?:'s)? combination|(?:pin|phone|serial|account) number)\b",
        amounts=r"\b(?:how (?:many|much)|number of|remainder|sum|probability)\b|\b[a-z] ?\+ ?[a-z]\b",
    ),
    "Chinese": Language(
        nouns=("答案", "答"),
        verbs="(?:应该?|應該?|就)?[是为為]",
        choices="(?:故|[应應][该該]?|所以|因此|答案|本[题題]|我)[选選][择擇]?(?![项項])|正[确確]的?[选選][项項][是为為:]",
        option_nouns="[选選][项項]",
        conjunctions="[和与與及]",
        disjunctions="或者?",
        negations="[不无無没沒误誤错錯]",
        modifiers="以[上下]|的(?:[平立]方|倍[数數]|倒[数數]|相反[数數])",
        orderings="[从從]小到大|[从從]大到小|[顺順]序|依次|排序",
        units="(?:平方|立方)?[厘分毫]?米|公[里斤]|毫?升|小[时時]|分[钟鐘]|[个個只本件张張名人次种種元岁歲天年秒克度]",
        ratios="之比|比[值例]|的比(?![分赛賽])",
        codes="密[码碼]|[编編][号號码碼]",
        amounts="多少[个個种種]",
    ),
    "Japanese": Language(
        nouns=("答え", "正解", "解答"),
        verbs="は、?",
        suffixes="です|である|になります|となります",
        option_nouns="選択肢",
        conjunctions="と",
        disjunctions="または",
        negations="ではな|ではありませ|じゃな",
        modifiers="未満",
        orderings="順に",
        units="[円枚回歳つ]|通り",
    ),
    "Korean": Language(
        nouns=("정답", "답"),
        verbs="은",
        suffixes="번?(?:입니다|이다)|번",
        conjunctions="[와과]",
        disjunctions="또는",
        negations="아[닙니님]",
        modifiers="이상|이하|미만|초과",
        orderings="순서대로",
        units="[개명원]",
    ),
    "Russian": Language(
        nouns=("ответ",),
        option_nouns="вариант",
        conjunctions="и",
        disjunctions="или",
        negations=r"\bне(?:верн\w*)?\b",
        modifiers=r"\b(?:более|менее)\b",
        orderings="в порядке",
        units=r"руб(?:л\w+)?|штук[аи]?|к?[мг]|[см]м",
        ratios="отношени",
    ),
    "German": Language(
        nouns=("antwort",),
        verbs=r" (?:ist|lautet)\b",
        conjunctions="und",
        disjunctions="oder",
        negations=r"\b(?:nicht|falsch)\b",
        modifiers=r"\b(?:(?:mehr|weniger) als|mindestens|höchstens|mio|mrd)\b",
        predicates="ist|sind|hat",
        orderings=r"reihenfolge|\bsortiere",
        ratios="verhältnis",
    ),
    "French": Language(
        nouns=("réponse",),
        verbs=r"(?: finale| correcte)?(?: est\b| ?:)",
        conjunctions="et",
        disjunctions="ou",
        negations=r"\b(?:pas|faux|fausse)\b",
        modifiers=r"\b(?:(?:plus|moins) de|au (?:plus|moins))\b",
        predicates="est|sont",
        orderings=r"ordre (?:dé)?croissant",
        ratios=r"\brapport\b",
    ),
    "Spanish": Language(
        nouns=("respuesta",),
        verbs=r"(?: final| correcta)?(?: es\b|:)",
        option_nouns="opción",
        conjunctions="y",
        disjunctions="o",
        negations=r"\b(?:incorrect|fals)[ao]\b",
        modifiers=r"\b(?:(?:más|menos) de|al menos)\b",
        predicates="es|son|tiene",
        orderings=r"\bordena|de m\w+or a m\w+or",
        ratios="razón|proporción",
    ),
    "Portuguese": Language(
        nouns=("resposta",),
        verbs=r"(?: final| correta)?(?: é\b|:)",
        option_nouns="opção|letra",
        disjunctions="ou",
        negations=r"\bnão\b",
        modifiers=r"\b(?:mais de|pelo menos)\b",
        orderings="ordem (?:de)?crescente",
        ratios="razão|proporção",
    ),
    "Italian": Language(
        nouns=("risposta",),
        verbs=r"(?: finale| corretta)?(?: è\b|:)",
        option_nouns="opzione",
        disjunctions="oppure",
        modifiers=r"\b(?:(?:più|meno) di|almeno|mili(?:on|ard)[eio])\b",
        orderings="ordine (?:de)?crescente",
        ratios="rapporto",
    ),
    "Hindi": Language(
        nouns=("उत्तर",),
        verbs="(?: है)",
        suffixes="है।?|।",
        option_nouns="विकल्प",
        conjunctions="और",
        disjunctions="या",
        negations="नहीं",
        modifiers="लाख|करोड़",
    ),
    "Indonesian": Language(
        nouns=("jawaban", "jawabannya"),
        verbs=r"(?: akhir| yang benar)?(?: adalah\b|:)",
        conjunctions="dan",
        disjunctions="atau",
        negations=r"\bbukan\b",
        modifiers=r"\b(?:ribu|juta|miliar|(?:lebih|kurang) dari)\b",
        predicates="adalah",
        orderings="urutkan",
        ratios="perbandingan|rasio",
    ),
}
# Maps full-width characters to ASCII, and the ideographic full stop to a line break.
_TO_HALF_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("。"): ord("\n")}


def join_patterns(field: str) -> str:
    """Return a non-capturing group that matches the pattern `field` of any language."""
    return f"(?:{'|'.join(filter(None, (getattr(language, field) for language in LANGUAGES.values())))})"


NEGATION = re.compile(join_patterns("negations"), re.IGNORECASE)
MODIFIER = re.compile(join_patterns("modifiers"), re.IGNORECASE)


def to_half_width(text: str) -> str:
    """Return `text` with ASCII in place of full-width characters. Offsets do not change."""
    return text if text.isascii() else text.translate(_TO_HALF_WIDTH)


def to_lowercase(text: str) -> str:
    """Return `text` in lowercase, with the same offsets. Only `İ` would become two characters."""
    return text.replace("İ", "I").lower()
