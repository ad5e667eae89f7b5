import json
from collections import Counter

import polars as pl
import pytest

from tts_async.config.benchmark import Benchmark
from tts_async.datasets import problem_file
from tts_async.datasets.cells import derive_problem_id
from tts_async.datasets.exposed_columns import ExposedColumns, expose_columns
from tts_async.datasets.loader import describe_problem, load_problems_with_notes
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.messages import Message

ROW = {"question": "What is 6*7?"}
OPTIONS = ["40", "42", "44"]
QUESTION_WITH_OPTIONS = "What is 6*7?\n\nA. 40\nB. 42\nC. 44\n\nAnswer with the letter of the right option."
CHAT = [{"role": "system", "content": "Be careful."}, {"role": "user", "content": "What is 6*7?"}]
VERL_ROW = {
    "prompt": CHAT,
    "reward_model": {"ground_truth": "42"},
    "extra_info": {"index": 0, "answer": "42"},
}


@pytest.fixture
def load(tmp_path):
    """A function that writes rows to a file and returns its problems. It stores the notes in `load.notes`."""

    def load_rows(*rows, suffix="jsonl", **settings):
        path = tmp_path / f"p.{suffix}"
        if suffix == "parquet":
            pl.DataFrame(rows).write_parquet(path)
        elif suffix == "csv":  # As pandas writes lists and objects.
            pl.DataFrame([{name: str(value) for name, value in row.items()} for row in rows]).write_csv(path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        problems, load_rows.notes = load_problems_with_notes("b", Benchmark(path=str(path), **settings))
        return problems

    return load_rows


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"choices": OPTIONS, "answer": 1},
        {"options": OPTIONS, "answer": "B", "answer_index": 1},
        {"options": OPTIONS, "answer": "42"},
        {"options": ["A)40", "B)42", "C)44"], "correct": "b"},
        {"options": "a ) 40 , b ) 42 , c ) 44", "correct": "b"},
        {"options": "['40' '42'\n '44']", "label": "(B)"},
        {"options": dict(zip("ABC", OPTIONS, strict=True)), "answer_idx": "B"},
        {"choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {
            "question": {"stem": ROW["question"], "choices": [{"text": text} for text in OPTIONS]},
            "answerKey": "B",
        },
        {"A": "40", "B": "42", "C": "44", "D": "", "Answer": "B"},
        {"option1": "40", "option2": "42", "option3": "44", "answer": "2"},
    ],
    ids=json.dumps,
)
def test_every_option_layout_is_lettered(load, row, suffix):
    if suffix == "csv" and "question" in row:
        suffix = "json"  # In a CSV file, a question is text.
    (problem,) = load(ROW | row, suffix=suffix)
    assert (problem.question, problem.gold, problem.choices) == (QUESTION_WITH_OPTIONS, "B", tuple(OPTIONS))
    assert not problem.columns


def test_index_base_is_inferred_from_whole_file(load):
    rows = [{"id": n, "question": f"q{n}", "options": ["x", "y"], "answer": n} for n in (1, 2)]
    assert load(*rows, ids=["1"])[0].gold == "A"
    assert load(rows[0])[0].gold == "B"
    assert "option indexes that start at 0" in load.notes[0]


def test_ambiguous_numeric_answer_requires_answer_is(load):
    row = ROW | {"choices": ["2", "7", "9"], "answer": 2}
    with pytest.raises(InputError, match='answer_is = "text" or "index_from_0" or "index_from_1"'):
        load(row)
    golds = [load(row, answer_is=answer_is)[0].gold for answer_is in ("text", "index_from_1", "index_from_0")]
    assert golds == ["A", "B", "C"]


@pytest.mark.parametrize(
    "options",
    [
        {"Correct Answer": "yes", "Incorrect Answer 1": "no", "Incorrect Answer 2": "never"},
        {"target_scores": {"yes": 1, "no": 0, "never": 0}},
        {"choices": ["yes", "no", "never"], "answer": 0},
    ],
)
def test_revealing_option_order_is_shuffled(load, options):
    rows = [{"question": f"q{n}"} | options for n in range(90)]
    problems, reseeded = load(*rows), load(*rows, shuffle_seed=1)
    assert all(f"\n{problem.gold}. yes\n" in problem.question for problem in problems)
    assert min(Counter(problem.gold for problem in problems)[letter] for letter in "ABC") > 15
    assert load(*reversed(rows)) == problems[::-1] != reseeded[::-1]
    assert [problem.id for problem in reseeded] == [problem.id for problem in problems]


def test_question_with_displayed_options_is_unchanged(load):
    question = "What is 6*7? (A) 44 (B) 40 (C) 42"
    (problem,) = load({"question": question, "options": OPTIONS, "answer": "42"})
    assert (problem.id, problem.question, problem.gold) == (derive_problem_id(question), question, "C")


def test_several_correct_options_form_one_answer_by_default(load):
    row = ROW | {"options": OPTIONS, "answer": ["C", "A"]}
    assert load(row)[0].golds == ("AC",)
    assert "letters of all" in load(row)[0].question
    assert load(row, answer_is="any_of")[0].golds == ("A", "C")


@pytest.mark.parametrize(
    "row",
    [
        {"a": 6, "b": 7},
        {"wrong_answer": "41"},
        {"label": "easy"},
        {"image": None},
        {"context": "6*7"},
        {"idx": 3},
    ],
)
def test_lookalike_columns_do_not_change_question(load, row):
    (problem,) = load(ROW | {"answer": 42} | row)
    assert (problem.id, problem.question, problem.gold) == (
        derive_problem_id(ROW["question"]),
        ROW["question"],
        "42",
    )


def test_context_precedes_question(load):
    row = {"Body": "A shelf.", "Question": "How many?", "Hint": ["Six boxes.", "Seven cups."]}
    assert load(row)[0].question == "A shelf.\n\nHow many?"
    assert load.notes[1].startswith("Columns not sent to the model: 'Hint'")
    two_contexts = load(row, columns={"context": ["body", "Hint"]})
    assert two_contexts[0].question == "A shelf.\n\nSix boxes.\nSeven cups.\n\nHow many?"
    assert load(row, columns={"context": ""})[0].question == "How many?"
    assert load({"instruction": "Add 1 and 2.", "input": ""})[0].question == "Add 1 and 2."


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_verl_layout_is_read(load, suffix):
    (problem,) = load(VERL_ROW, VERL_ROW, VERL_ROW, suffix=suffix, by="extra_info.index")
    assert (problem.history, problem.question) == ((Message("system", "Be careful."),), "What is 6*7?")
    assert (problem.gold, problem.columns["extra_info.index"]) == ("42", 0)
    assert "reward_model" not in problem.columns
    assert "Skipped 2 duplicate rows" in load.notes[-1]


def test_nested_columns_and_rows_keyed_by_id_are_read(load):
    row = {"data": {"turns": ["What is 6*7?"], "key": 42}}
    (problem,) = load(row, columns={"question": "data.turns.0", "answer": "data.key"})
    assert (problem.question, problem.gold, problem.columns) == ("What is 6*7?", "42", {})
    assert [problem.id for problem in load({"p1": ROW, "p2": ROW})] == ["p1", "p2"]


def test_repeated_questions_get_distinct_ids(load):
    rows = [ROW | {"idx": 0}, ROW | {"idx": 1}, {"question": "Other?", "idx": 2}]
    assert [problem.id for problem in load(*rows)] == ["0", "1", derive_problem_id("Other?")]
    assert [problem.gold for problem in load(ROW | {"answer": 1}, ROW | {"answer": 2})] == ["1", "2"]


@pytest.mark.parametrize(
    ("row", "settings", "golds"),
    [
        ({"answer": ["42", "forty-two"]}, {}, ("42", "forty-two")),
        ({"answers": {"text": ["Paris", "in France"], "answer_start": [0, 6]}}, {}, ("Paris", "in France")),
        ({"answer": ["2", "3"]}, {"answer_is": "any_of"}, ("2", "3")),
        ({"answer": ["2", "3"]}, {"answer_is": "all_of"}, ("2, 3",)),
        ({"answer": [2, 3]}, {}, ("[2,3]",)),
        ({"answer": ["2", "3"]}, {"grader": "judge", "judge": "j"}, ('["2","3"]',)),
        ({"answer": "3,5"}, {"answer_is": "as_typed"}, ("3,5",)),
        ({"solution": r"It is $\boxed{\frac{84}{2}}$."}, {}, (r"\frac{84}{2}",)),
    ],
)
def test_gold_answers_are_parsed(load, row, settings, golds):
    assert load(ROW | row, **settings)[0].golds == golds


def test_comma_list_is_accepted_next_to_decimal_points(load):
    golds = ["3,5", "0.25", r"\pi"]
    assert [
        problem.gold for problem in load(*({"question": gold, "answer": gold} for gold in golds))
    ] == golds


def test_occasional_unescaped_latex_is_restored(load):
    rows = [{"question": f"q{n}", "options": ["\frac12" if n == 0 else "1", "2"]} for n in range(30)]
    assert load(*rows)[0].choices == (r"\frac12", "2")


def test_images_can_be_skipped_or_ignored(load):
    rows = ROW | {"image": "data:image/png;base64,AAAA"}, {"question": "Other?", "image": ""}
    assert [problem.question for problem in load(*rows, images="skip")] == ["Other?"]
    assert [problem.columns for problem in load(*rows, images="ignore")] == [{}, {}]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"image_1": {"path": "a.png"}}, {}, "'image_1' contains an image.*images = \"skip\""),
        ({"question": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "a message contains an image"),
        (
            {"question": [*CHAT, {"role": "assistant", "content": "42"}]},
            {},
            "has the role assistant",
        ),
        ({"answer": ["2", "3"]}, {}, "any_of.*all_of"),
        ({"answer": ["Paris", "Rome"]}, {}, "any_of.*all_of"),
        ({"options": OPTIONS, "answer": "D"}, {}, "'D' matches none of the options"),
        ({"options": "40 or 42"}, {}, "is not a list of at most 26 options"),
        ({"Antworten": OPTIONS, "answer": "B"}, {}, r'options = \["Antworten"\]'),
        ({"w1": 40, "w2": 42, "w3": 44, "answer": "B"}, {}, r'options = \["w1", "w2", "w3"\]'),
        ({}, {"columns": {"context": "Text"}}, "no 'Text' for the context"),
        ({"level": 1}, {"by": ["topic"]}, "no column 'topic'.*Choose from 'level'"),
        ({"level": 1}, {"cluster_by": "topic"}, "cluster_by: .*no column 'topic'.*Choose from 'level'"),
        ({"answer": 1}, {"by": ["answer"]}, "no column 'answer'"),
        ({"deep": json.loads("[" * 300 + "]" * 300)}, {}, "nested too deeply"),
    ],
)
def test_invalid_row_error_suggests_fix(load, row, settings, message):
    with pytest.raises(InputError, match=message):
        load(ROW | row, **settings)


def test_memory_limit_is_enforced(load, monkeypatch):
    monkeypatch.setattr(problem_file, "MAX_FILE_BYTES", 5000)
    with pytest.raises(InputError, match="kept in memory"):
        load(*({"question": f"q{n}"} for n in range(10)))


def test_only_listed_columns_are_exposed_unaltered(load):
    cases = [{"input": "1 2", "output": "3"}]
    columns = {"cases": cases, "target_language": "de \ud83d", "Weg": "Multiply.", "level": 1.5}
    (problem,) = load(ROW | {"answer": 42} | columns)
    assert "context" not in load.notes[0]
    assert Problem.from_row(problem.to_row()) == problem

    expose_columns([problem], ("cases", "target_language"), ["cases"])
    exposed = ExposedColumns(problem)
    assert exposed == {"cases": cases, "target_language": "de ?"}
    assert exposed.get("absent") is None
    for look_up in (exposed.get, exposed.__getitem__, exposed.__contains__):
        with pytest.raises(InputError, match=r'expose_columns = \["cases", "target_language", "Weg"\]'):
            look_up("Weg")
    expose_columns([problem], None, [])
    assert ExposedColumns(problem) == {}


@pytest.mark.parametrize(
    ("names", "read_names", "message"),
    [
        (("levle",), [], "no column 'levle'.*Choose from 'level'"),
        (None, ["level"], r'expose_columns = \["level"\] under \[benchmarks.b\]'),
        (None, ["*"], r"expose_columns = \[\].*have 'level'"),
    ],
)
def test_missing_exposed_column_is_refused(load, names, read_names, message):
    with pytest.raises(InputError, match=message):
        expose_columns(load(ROW | {"answer": 42, "level": 1}), names, read_names)


def test_description_has_gold_and_escapes_control_characters(load):
    (problem,) = load({"id": "p", "question": "Which?\x1b[2J", "choices": ["x", "y"], "answer": "y"})
    lines = describe_problem(problem, Benchmark(path="p")).splitlines()
    assert lines[:4] == ["Problem p of b", "  user:", "    Which?\\x1b[2J", ""]
    assert lines[-2:] == ["  gold: B", "  grader: choice"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("in_one_column", [False, True])
def test_option_that_resembles_list_is_not_split(load, suffix, in_one_column):
    distractors = ["[1, 2]", "[2, 3]"]
    columns = (
        {"distractors": distractors}
        if in_one_column
        else dict(zip(["distractor1", "distractor2"], distractors, strict=True))
    )
    (problem,) = load(ROW | {"Correct Answer": "[0, 1]"} | columns, suffix=suffix)
    assert sorted(problem.choices) == ["[0, 1]", *distractors]
    assert problem.choices["ABC".index(problem.gold)] == "[0, 1]"


@pytest.mark.parametrize(
    "gold",
    ["3,5", "3,5 m", "12,5%", "4,50 €", "#WERT!", "#¡VALOR!", "#NV", "02. Jan", "Mar-40", "1.23457E+11"],
)
def test_spreadsheet_artifact_is_rejected_among_latex(load, gold):
    rows = [{"question": f"Q{n}", "answer": answer} for n, answer in enumerate([gold, r"\pi", r"\sqrt2"])]
    with pytest.raises(InputError, match="line 1: the answer"):
        load(*rows)


def test_accepted_ambiguous_comma_gets_note(load):
    load(*({"question": f"Q{n}", "answer": answer} for n, answer in enumerate(["3,5", "0.25", "(1,2)"])))
    assert "a comma is read as a list separator" in load.notes[0] and "'3,5'" in load.notes[0]


def test_indexes_into_ambiguous_columns_require_mapping(load):
    row = ROW | dict(zip("abc", OPTIONS, strict=True))
    with pytest.raises(InputError, match="seem to refer to options in 'a', 'b', 'c'"):
        load(row | {"answer": 1})
    assert load(row | {"answer": 1}, columns={"options": list("abc")})[0].question == QUESTION_WITH_OPTIONS
    assert load(row | {"answer": 126})[0].gold == "126"
