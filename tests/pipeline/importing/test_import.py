import json
import random
import signal
from pathlib import Path

import polars as pl
import pytest

from tests.harness import wait_until
from tts_async.errors import InputError
from tts_async.pipeline.importing import reader
from tts_async.pipeline.importing.stage import import_trajectories

CASES_DIRECTORY = Path(__file__).parents[2] / "cases"


def make_row(step, **fields):
    return {"problem": "p", "seed": 0, "step": step, "text": f"answer {step}"} | fields


def make_node(node_id, parent_id, **fields):
    return {"problem": "p", "seed": 0, "id": node_id, "parent_id": parent_id, "text": "An answer."} | fields


@pytest.fixture
def import_rows(tmp_path):
    def import_rows(rows, columns=None):
        (tmp_path / "t.jsonl").write_text("".join(json.dumps(record) + "\n" for record in rows))
        return import_trajectories(tmp_path / "t.jsonl", tmp_path / "run", columns or {})

    return import_rows


def read_answers(run, *columns):
    return run.answers().sort("problem", "seed", "step", "slot").select(columns).collect().rows()


def test_shuffled_rows_keep_their_positions(import_rows, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 30_000)
    rows = [
        json.loads(line)
        for line in (CASES_DIRECTORY / "small_model_trajectories.jsonl").read_text().splitlines()
    ]
    random.Random(0).shuffle(rows)
    run = import_rows(rows)

    names = ("model", "problem", "seed", "step", "text")
    assert sorted(read_answers(run, *names)) == sorted(
        tuple(record[name] for name in names) for record in rows
    )
    assert run.answers().collect()["key"].n_unique() == 216
    assert run.read_plan().select("states", "answers").rows() == [(12, 12)] * 18
    assert run.read_problems()["imported", "What is 42 * 25?"].gold == "1050"
    assert [
        (experiment.model, experiment.seeds, experiment.states) for experiment in run.manifest.job.experiments
    ] == [
        ("granite_only", 3, 12),
        ("mixed", 3, 12),
    ]


@pytest.mark.parametrize("first_step", [0, 1])
def test_uneven_chains_are_numbered_from_one(import_rows, first_step):
    run = import_rows([make_row(first_step + n) for n in range(3)] + [make_row(first_step, seed=42)])
    assert read_answers(run, "seed", "step", "parents") == [(0, 1, []), (0, 2, [0]), (0, 3, [0]), (42, 1, [])]
    assert run.read_plan().sort("seed").select("seed", "states", "answers").rows() == [(0, 3, 3), (42, 1, 1)]
    assert run.read_problems()["imported", "p"].gold is None


def test_slots_and_parents_are_renumbered(import_rows):
    second = [make_row(2, slot=slot, parents=parents) for slot, parents in [(1, [3, 1]), (2, [2]), (3, [])]]
    run = import_rows(second + [make_row(1, slot=slot) for slot in (3, 2, 1)])
    assert read_answers(run, "slot", "parents") == [(0, []), (1, []), (2, []), (0, [2, 0]), (1, [1]), (2, [])]
    assert run.read_plan()["variant"].to_list() == [run.manifest.job.experiments[0].variant] == ["N=3 K=2"]


def test_csv_jsonl_and_parquet_are_equivalent(tmp_path, import_rows):
    (tmp_path / "t.csv").write_text(
        "Problem ID;Seed;Iteration;Response;Parents;Is correct;Cluster;Embedding\n"
        "p;0;1.0;answer 1;NA;TRUE;3.0;[3. 4.]\np;0;2e+00;answer 2;[0];0;-1;0, -0.5\np;0;3;;;;;\n"
    )
    rows = [
        make_row(1, parents=None, correct=True, cluster=3, embedding=[3.0, 4.0]),
        make_row(2, parents=[0], correct=False, cluster=None, embedding=[0.0, -0.5]),
        make_row(3, text=None, parents=None, correct=None, cluster=None, embedding=None),
    ]
    pl.DataFrame(rows).write_parquet(tmp_path / "t.parquet")

    other_runs = [
        import_trajectories(tmp_path / f"t.{extension}", tmp_path / extension)
        for extension in ("csv", "parquet")
    ]
    for run in (import_rows(rows), *other_runs):
        assert read_answers(run, "text", "parents", "correct", "given_cluster") == [
            ("answer 1", [], True, "3"),
            ("answer 2", [0], False, None),
            ("", [0], None, None),
        ]
        vectors = dict(run.open_table("vectors").scan().collect().rows())
        answer_vectors = [vectors.get(key) for (key,) in read_answers(run, "given_vector")]
        assert answer_vectors == [pytest.approx([0.6, 0.8]), [0.0, -1.0], None]


def test_scores_tokens_and_costs_are_stored(import_rows):
    usage = {"prompt_tokens": 10, "output_tokens": 20.0, "cost": 0.25, "randomized": "yes"}
    rows = [
        make_row(1, score=-2.5, correct=True, **usage),
        make_row(2, correct=False, score="NA"),
        make_row(3),
    ]
    columns = (
        "grade_score",
        "correct",
        "given_input_tokens",
        "given_output_tokens",
        "given_cost",
        "randomized",
    )
    assert read_answers(import_rows(rows), "score", *columns) == [
        (None, -2.5, True, 10, 20, 0.25, True),
        (None, 0.0, False, None, None, None, None),
        (None,) * 7,
    ]


@pytest.mark.parametrize(("columns", "expected"), [({"score": ""}, None), ({"correct": "score"}, True)])
def test_score_column_can_be_ignored_or_remapped(import_rows, columns, expected):
    run = import_rows([make_row(1, score="correct")], columns)
    assert read_answers(run, "given_score", "correct") == [(None, expected)]


def test_tree_is_stored_by_depth_in_generation_order(import_rows, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 1)
    links = {4: (2, 40), 1: (None, 0), 3: (1.0, 10), 2: (1, 20), 5: (99, 30)}
    rows = [make_node(node_id, parent_id, iteration=step) for node_id, (parent_id, step) in links.items()]
    run = import_rows(rows)
    assert read_answers(
        run, "given_id", "given_parent_id", "step", "slot", "parents", "generation_index"
    ) == [
        ("1", None, 1, 0, [], 0),
        ("5", "99", 1, 1, [], 3),
        ("3", "1", 2, 0, [0], 1),
        ("2", "1", 2, 1, [0], 2),
        ("4", "2", 3, 0, [1], 4),
    ]
    assert len(set(read_answers(run, "key"))) == 5
    assert run.read_plan().select("variant", "states", "answers").rows() == [("", 3, 5)]


def test_dotted_ids_are_stored_unchanged(import_rows):
    links = [("0", None), ("0.0", "0"), ("0.1", "0"), ("0.0.0", "0.0")]
    run = import_rows([make_node(*link) for link in links])
    assert read_answers(run, "given_id", "given_parent_id") == links
    assert read_answers(run, "step", "parents") == [(1, []), (2, [0]), (2, [0]), (3, [0])]


def test_generation_order_is_unknown_if_child_precedes_parent(import_rows):
    rows = [
        make_node("b", "a"),
        make_node("a", None),
        make_node("a", -1, seed=1),
        make_node("b", "a", seed=1),
    ]
    assert read_answers(import_rows(rows), "generation_index") == [(None,), (None,), (0,), (1,)]


@pytest.mark.parametrize("fields", [{"id": 7}, {"id": 7, "parent_id": 7, "slot": 0}])
def test_ids_are_ignored_beside_steps_and_slots(import_rows, fields):
    run = import_rows([make_row(1, **fields), make_row(2, **fields)])
    assert read_answers(run, "step", "parents", "given_id") == [(1, [], None), (2, [0], None)]


def test_equal_embeddings_are_stored_once(import_rows, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 1)
    run = import_rows([make_row(1, embedding=[1, 0]), make_row(2, embedding=[2, 0])])
    assert run.open_table("vectors").scan().collect()["vector"].to_list() == [[1.0, 0.0]]


def test_columns_can_be_mapped(import_rows):
    run = import_rows(
        [{"task": "p", "seed": 0, "t": 0, "answer": "x"}], {"problem": "task", "step": "t", "text": "answer"}
    )
    assert read_answers(run, "problem", "step", "text") == [("p", 1, "x")]


def test_problem_ids_may_differ_only_in_case(import_rows):
    assert read_answers(import_rows([make_row(1), make_row(2), make_row(1, problem="P")]), "problem") == [
        ("P",),
        ("p",),
        ("p",),
    ]


def test_method_name_cannot_refer_to_code(import_rows):
    run = import_rows([make_row(1, method="evil.py:Method")])
    assert [experiment.method for experiment in run.manifest.job.experiments] == ["evil.py-Method"]


def test_lone_surrogate_is_replaced(import_rows):
    assert read_answers(import_rows([make_row(1, text="cut \ud83d")]), "text") == [("cut ?",)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([make_row(1), make_row(2), make_row(1)], "line 3: .* already have an answer, in line 1"),
        ([make_row(1), make_row(3)], "line 2: .* has no step 2"),
        ([make_row(0), make_row(1, seed=1)], "line 2: .* has no step 0"),
        ([make_row(2)], "line 1: .* has no step 1"),
        ([make_row(1), make_row(1, slot=1), make_row(2)], "line 3: the previous step has 2 answers"),
        ([make_row(1), make_row(2, parents=[4])], "line 2: the previous step has no slot 4"),
        ([make_row(1, parents=[0])], "line 1: the previous step has no slot 0"),
        ([make_row(1, problem="P"), make_row(2)], "line 2: the problem is spelt 'p', but 'P' in line 1"),
        (
            [make_row(1, problem="\xe9"), make_row(1, problem="e\u0301", slot=1)],
            r"spelt 'e.u0301', but '.xe9'",
        ),
        ([make_row(1), make_row(1.5)], "line 2: step is '1.5'"),
        ([make_row(1, problem=None)], "line 1: the problem is empty"),
        ([make_row(1, gold="\frac{1}{2}")], "line 1: .frac was read as a control character"),
        ([make_row(1, correct=0.5)], "line 1: correct is '0.5'"),
        ([make_row(1, gold="1"), make_row(2, gold="2")], "line 2: problem 'p' has the gold '2'"),
        (
            [make_row(1, embedding=[1, 0]), make_row(2, embedding=[1])],
            "line 2: the embedding has 1 dimensions",
        ),
        ([make_row(1), make_row(2, embedding=[1])], "line 1 has no embedding"),
        ([make_row(1, embedding="[0.1 ... 0.2]")], "line 1: embedding is"),
        ([make_row(1, embedding=[float("nan")])], "finite numbers"),
        ([{"problem": "p", "seed": 0, "text": "x"}], "line 1: there is no 'step'"),
        ([{"problem": "p", "seed": 0, "id": 1, "t": 1, "text": "x"}], "line 1: there is no 'step'"),
        ([make_row(1, id=1), make_row(2, id=2, parent_id=1)], "line 2: .* first row needs both"),
        ([make_node("a", None), make_node("a", None)], "line 2: .* the id 'a', in line 1"),
        ([make_node("a", None), make_node(None, "a")], "line 2: the id is empty"),
        ([make_node("a", None), make_node("b", "c"), make_node("c", "b")], "line 2: .* 'b' form a cycle"),
        ([make_node("a", "a")], "line 1: .* form a cycle"),
        ([make_row(1, score="C")], "line 1: score is 'C'.* --column score="),
        ([make_row(1, score="inf")], "Write a finite number"),
        ([make_row(1, cost=-1)], "line 1: cost is '-1'"),
        ([make_row(1, output_tokens=1.5)], "line 1: output_tokens is '1.5'"),
        ([{"problem": "p", "step": 1, "text": "x"}], "no 'seed' .*--column seed=NAME"),
    ],
)
def test_invalid_row_is_named_and_leaves_no_files(import_rows, tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        import_rows(rows)
    assert [path.name for path in tmp_path.iterdir()] == ["t.jsonl"]


def test_repeated_import_changes_nothing(import_rows):
    import_rows([make_row(1), make_row(2)])
    run = import_rows([make_row(1), make_row(2)])
    with pytest.raises(InputError, match="already contains other data"):
        import_rows([make_row(1, text="other")])
    assert read_answers(run, "text") == [("answer 1",), ("answer 2",)]


def test_output_directory_must_be_empty(import_rows, tmp_path):
    (tmp_path / "run").mkdir()
    (notes := tmp_path / "run" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="left unchanged"):
        import_rows([make_row(1)])
    assert list(notes.parent.iterdir()) == [notes]
    notes.unlink()
    assert read_answers(import_rows([make_row(1)]), "text") == [("answer 1",)]


def test_chat_messages_and_foreign_values_are_parsed(tmp_path):
    record = {"problem": "p", "seed": 0, "step": 1, "gold": "NA", "finish_reason": "MAX_TOKENS"}
    file = tmp_path / "theirs.jsonl"
    file.write_text(json.dumps(record | {"text": [{"role": "assistant", "content": "\\boxed{1}"}]}))
    run = import_trajectories(file, tmp_path / "run")
    assert run.answers().select("text", "finish_reason").collect().rows() == [("\\boxed{1}", "length")]
    assert [problem.gold for problem in run.read_problems().values()] == [None]

    file.write_text(json.dumps(record | {"text": ["one reply", "another"]}))
    with pytest.raises(InputError, match="a row for each response"):
        import_trajectories(file, tmp_path / "other")


def test_thinking_is_separated_from_text(tmp_path):
    file = tmp_path / "t.jsonl"
    file.write_text(json.dumps(make_row(1, text="<think>\\boxed{1}</think>\\boxed{2}")))
    assert read_answers(import_trajectories(file, tmp_path / "run"), "text", "thinking") == [
        ("\\boxed{2}", "\\boxed{1}")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_killed_import_leaves_no_temporary_directory(harness, signal_number):
    rows = (json.dumps({"problem": n, "seed": 0, "step": 1, "text": "a"}) for n in range(200_000))
    (harness.directory / "long.jsonl").write_text("\n".join(rows))
    process = harness.start_command("import", "long.jsonl")
    wait_until((harness.directory / "runs/.long.importing/run").exists)
    process.send_signal(signal_number)
    process.communicate()
    if signal_number == signal.SIGKILL:
        (harness.directory / "empty.jsonl").write_text('{"problem": 1, "seed": 0, "step": 2, "text": "a"}')
        with pytest.raises(InputError, match="no step 1"):
            import_trajectories(harness.directory / "empty.jsonl", harness.directory / "runs/other")
    assert list((harness.directory / "runs").iterdir()) == []
