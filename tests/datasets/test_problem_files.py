import csv
import io
import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tts_async.config.benchmark import Benchmark
from tts_async.datasets.loader import load_problems, measure_benchmark
from tts_async.errors import InputError

ROWS = [
    ("01", "Agent number?", "007"),
    ("p2", 'Half of one, "exactly"?\nGive a fraction; no words.', "1/2"),
    ("p3", "Café: which n work?", "4, 5"),
    ("p4", "Still open?", None),
    ("p5", "What does pandas call it?", "NA"),
]
HEADER = ("id", "question", "answer")
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def format_csv(delimiter=",", header=HEADER, rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def load(tmp_path):
    """A function that writes a file and returns the (id, question, gold) of its problems."""

    def load_file(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        problems = load_problems("mine", Benchmark(path=str(tmp_path / name), **settings))
        return [(problem.id, problem.question, problem.gold) for problem in problems]

    return load_file


FILE_VARIANTS = {
    "plain.csv": format_csv(),
    "tabs.tsv": format_csv("\t"),
    "semicolons.csv": "sep=;\n" + format_csv(";"),
    "excel.CSV": format_csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": format_csv("\t").encode("utf-16"),
    "titled.csv": "Problem\nExported on Monday,,\n\n" + format_csv() + ",,\n\n",
    "renamed.csv": format_csv(header=(" Problem ID", "PROBLEM", "Final-Answer ")),
    "indexed.csv": format_csv(header=("", *HEADER), rows=[(n, *row) for n, row in enumerate(ROWS)]),
    "joined.csv": format_csv(rows=ROWS[:2]) + format_csv(rows=ROWS[2:]),
    "lines.jsonl": JSONL,
    "pasted.jsonl": f"```json\n// Mine\n{JSONL}\n```",
    "lines.json": JSONL.encode("utf-8-sig"),
    "array.jsonl": json.dumps(OBJECTS, indent=0),
    "wrapped.json": json.dumps({"version": 2, "problems": OBJECTS}),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_same_problems(load, name):
    assert load(name, FILE_VARIANTS[name]) == ROWS


def test_parquet_gives_same_problems(load):
    content = io.BytesIO()
    pl.DataFrame(OBJECTS).write_parquet(content)
    assert load("p.parquet", content.getvalue()) == ROWS


@pytest.mark.parametrize(
    "literal", ["1.50", "1e3", "0", "123456789012345678901234567890", "[1.0,2]", "false"]
)
def test_json_numbers_keep_their_spelling(load, literal):
    assert load("p.jsonl", f'{{"id": 0, "question": "q", "answer": {literal}}}') == [("0", "q", literal)]


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"question": "q", "answer": "3 + 4 = 7 apples.\n#### 7"}, "7"),
        ({"question": "q", "final_answer": ["7"]}, "7"),
        ({"question": "q", "answer": float("nan")}, None),
        ({"problem": "q", "solution": "A long proof."}, None),
        ({"prompt": [{"role": "user", "content": "q"}], "target": 7}, "7"),
    ],
)
def test_common_dataset_layouts_are_read(load, row, gold):
    assert load("p.jsonl", json.dumps(row))[0][1:] == ("q", gold)


def test_columns_can_be_mapped(load):
    content = format_csv(header=("Nr", "Frage", "question"))
    assert load("p.csv", content, columns={"id": "nr", "question": "Frage", "answer": "question"}) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", 'id,question,answer\n1,"two\nlines",3\n2,Which n?,4, 5\n', "line 4 does not match"),
        ("p.csv", "id,question,answer\n1,q\n", "line 2 does not match"),
        ("p.csv", "id,question,answer,\n1,Which n?,4,5\n", "line 2 does not match"),
        ("p.csv", 'id,question,answer\n1,"open,3\n2,q,4\n', "line 2: a quoted cell does not end"),
        ("p.csv", "id,question\n1,a\n2,b\n1,c\n", "line 4 repeats the id '1' of line 2"),
        ("p.tsv", "What is 6*7?\t42\nAnd 2+3?\t5\n", "seems to have no header"),
        (
            "p.csv",
            "question,answer\na,1\nb,#DIV/0!\n",
            "line 3: the answer '#DIV/0!' looks like a spreadsheet",
        ),
        (
            "p.csv",
            "question,answer\na,02-Jan\n",
            "looks like a spreadsheet error or an automatically converted",
        ),
        ("p.csv", "question;answer\na;3,5\n", "line 2: the answer '3,5' may have a decimal comma"),
        ("p.csv", "question;answer\na;12.000\n", "a point as thousands separator"),
        ("p.csv", "id,question\n1, \n", "line 2: the question is empty"),
        ("p.csv", "Nr,Frage\n1,a\n", "no 'question' .*'Frage'.*columns = "),
        ("p.csv", "problem,prompt\na,b\n", "'problem', 'prompt' could each be the question"),
        ("p.csv", "question\nCafé?".encode("cp1252"), "not UTF-8.*Caf"),
        ("p.csv", "", "contains no rows"),
        ("p.jsonl", '{"question": "a"}\n\n{"question": "\\sqrt 2"}', "line 3 is not valid JSON"),
        ("p.jsonl", '{"question": "a"}\n{"question": "b"\n{"question": "c"}', "line 2 is not valid JSON"),
        ("p.jsonl", '{"question": "a"}\n{"question": "b\n{"question": "c"}', "line 2 is not valid JSON"),
        ("p.json", '[{"question": "a"},\n', "line 2 is not valid JSON"),
        ("p.jsonl", '{"question": "a"}\n{"question": "b"}\n[1]', "line 3 is not a JSON object"),
        ("p.json", '[{"question": "a"},\n{"question": null}]', "item 2: the question is empty"),
        pytest.param("p.json", "[" * 100_000, "not valid JSON", id="deep"),
        ("p.jsonl", r'{"question": "a", "answer": "\frac{1}{2}"}', r"line 1: \\frac was .* write \\\\frac"),
        ("p.jsonl", r'{"question": "What is 6 \times 7?"}', r"line 1: \\times was read as a control"),
        ("p.parquet", "question\na\n", "not a valid Parquet file"),
        ("p.xlsx", "PK", "Save it as"),
    ],
)
def test_error_names_location(load, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(name, content)


def test_mapped_column_must_exist(load):
    with pytest.raises(InputError, match="no 'Antwort' for the answer"):
        load("p.csv", format_csv(), columns={"answer": "Antwort"})


def test_text_round_trips_through_csv_and_jsonl(load):
    text = st.text(st.sampled_from('ab ,;\t"\n\\{}#é\u2028'), min_size=1).map(str.strip)
    text = text.filter(lambda value: value and "####" not in value)  # "####" is special in a gold answer.

    @settings(derandomize=True, max_examples=40, deadline=None)
    @given(st.lists(st.tuples(text, text), min_size=1, max_size=4), st.sampled_from(",;\t"))
    def check_round_trip(pairs, delimiter):
        rows = [(str(number), *pair) for number, pair in enumerate(pairs)]
        lines = [json.dumps(dict(zip(HEADER, row, strict=True)), ensure_ascii=False) for row in rows]
        assert load("p.csv", format_csv(delimiter, rows=rows)) == load("p.jsonl", "\n".join(lines)) == rows

    check_round_trip()


def format_question_csv(numbers):
    return "question\n" + "".join(f"q{number}\n" for number in numbers)


def test_default_ids_survive_added_and_reordered_rows(load):
    assert set(load("p.csv", format_question_csv([1, 2, 3]))) < set(
        load("p.csv", format_question_csv([4, 3, 1, 2]))
    )


def test_larger_sample_contains_smaller_sample(load):
    small = load("p.csv", format_question_csv(range(100)), sample=5)
    large = load("p.csv", format_question_csv(reversed(range(100))), sample=50)
    assert (len(small), len(large)) == (5, 50)
    assert set(small) < set(large)
    assert small != load("p.csv", format_question_csv(range(100)), sample=5, sample_seed=1)


def test_ids_select_existing_problems(load):
    assert load("p.csv", format_csv(), ids=["p3", "01"]) == [ROWS[0], ROWS[2]]
    with pytest.raises(InputError, match="no problem '1'"):
        load("p.csv", format_csv(), ids=[1])


def test_file_is_measured(tmp_path):
    (tmp_path / "p.csv").write_text("question\nab\nabcd\n")
    benchmark = Benchmark(path=str(tmp_path / "p.csv"))
    assert measure_benchmark(benchmark, load_problems("mine", benchmark)) == (2, 3.0)


@pytest.mark.parametrize(
    ("benchmark_table", "message"),
    [
        ({}, "Give path"),
        ({"builtin": "imo"}, "Choose one of imo_answerbench"),
        ({"builtin": "imo_answerbench"}, "Set judge"),
        ({"path": "p.csv", "grader": "judge"}, "Set judge"),
        ({"path": "p.csv", "grader": "games"}, "Reasoning Gym problems only"),
        ({"path": "p.csv", "size": 5}, "set sample"),
        ({"builtin": "reasoning_gym"}, "a task such as"),
    ],
)
def test_invalid_benchmark_table_is_rejected(benchmark_table, message):
    with pytest.raises(ValidationError, match=message):
        Benchmark(**benchmark_table)


def test_json_gold_keeps_large_integers(tmp_path):
    file = tmp_path / "problems.jsonl"
    file.write_text(f'{{"question": "Which?", "answers": [{10**30}, 2]}}')
    assert load_problems("mine", Benchmark(path=str(file)))[0].gold == f"[{10**30},2]"


def test_json_gold_with_unescaped_latex_is_rejected(tmp_path):
    file = tmp_path / "problems.jsonl"
    file.write_text('{"question": "Which?", "answer": "\\tan x"}')
    with pytest.raises(InputError, match="control character"):
        load_problems("mine", Benchmark(path=str(file)))
