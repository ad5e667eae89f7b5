import re

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tts_async.messages import THINKING_MARKER_PATTERN, normalize_finish_reason, split_thinking

MARKER_PAIRS = [
    ("<think>", "</think>"),
    ("<THINKING>", "</THINKING>"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("analysis", "assistantfinal"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.mark.parametrize(("opening", "closing"), MARKER_PAIRS)
def test_splits_complete_unopened_and_truncated_thinking(opening, closing):
    assert split_thinking(f"{opening}Maybe 15.{closing}\n\nIt is 12.") == ("It is 12.", "Maybe 15.")
    assert split_thinking(f"Maybe 15.{closing}It is 12.") == ("It is 12.", "Maybe 15.")
    assert split_thinking(f"{opening}Maybe 15, but") == ("", "Maybe 15, but")


@pytest.mark.parametrize(
    ("content", "separate_thinking", "parts"),
    [
        ("<|channel|>analysis<|message|>Hm<|end|>12", "", ("12", "Hm")),
        ("<|channel|>final<|message|>12<|return|>", "", ("12", "")),
        ("12<think>Or 15?</think>", "", ("12", "Or 15?")),
        ("<think>a</think>b</think>12", "", ("12", "a\nb")),
        ("<think>Hm</think>12", "Hm\n", ("12", "Hm\n")),
        ("more</think>12", "Hm", ("12", "Hm\nmore")),
    ],
)
def test_thinking_is_neither_lost_nor_duplicated(content, separate_thinking, parts):
    assert split_thinking(content, separate_thinking) == parts


@pytest.mark.parametrize("text", ["analysis shows 12", "\n I think x<y, [think] ", " <|x|> is a norm", ""])
def test_ordinary_text_is_unchanged(text):
    assert split_thinking(text) == (text, "")


def test_custom_markers():
    assert split_thinking("(*Hm*) 12", markers=("(*", "*)")) == ("12", "Hm")


FRAGMENTS = [
    *(marker for pair in MARKER_PAIRS for marker in pair),
    "<|end|>",
    "<thi",
    "nk>",
    "assistant",
    "final",
    *"A \n",
]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=7).map("".join), min_size=20, max_size=20))
def test_split_is_idempotent_and_matches_marker_pattern(texts):
    for text, is_match in zip(texts, pl.Series(texts).str.contains(THINKING_MARKER_PATTERN), strict=True):
        parts = split_thinking(text)
        assert split_thinking(*parts) == parts
        assert is_match == bool(re.search(THINKING_MARKER_PATTERN, text))
        assert is_match or parts == (text, "")


@pytest.mark.parametrize("fragment", ["<think>", "a</think>", "<think>a</think>b", "<a", " ", "a<|end|>"])
def test_split_takes_linear_time_on_repetitive_text(fragment):
    # Anything quadratic would take minutes on text of this length.
    assert split_thinking(fragment * (300_000 // len(fragment)) + "</think>12")[0].endswith("12")


def test_finish_reasons_are_normalized():
    assert list(map(normalize_finish_reason, ["MAX_TOKENS", "eos", "tool_calls"])) == [
        "length",
        "stop",
        "tool_calls",
    ]
