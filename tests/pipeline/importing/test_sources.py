import json
import sqlite3
from contextlib import closing

import pytest

from tests.pipeline.importing.test_import import make_node, make_row, read_answers
from tts_async.errors import InputError
from tts_async.pipeline.importing.experiments import describe_import
from tts_async.pipeline.importing.stage import import_trajectories


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def get_notes(run):
    return " ".join(describe_import(run.manifest))


@pytest.mark.parametrize("patterns", [["logs"], ["logs/**/*.jsonl"], ["logs/a.jsonl", "logs/more", "logs"]])
def test_files_directories_and_globs_make_one_run(tmp_path, patterns):
    write_rows(tmp_path / "logs/a.jsonl", [make_row(1, latency=3), make_row(2)])
    write_rows(tmp_path / "logs/more/b.jsonl", [make_node("x", None, seed=1), make_node("y", "x", seed=1)])
    run = import_trajectories([tmp_path / pattern for pattern in patterns], tmp_path / "run")
    assert read_answers(run, "seed", "step") == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert "Ignored columns: 'latency'" in get_notes(run)


def test_conflict_between_files_names_both(tmp_path):
    paths = [write_rows(tmp_path / f"{name}.jsonl", [make_row(1, text=name)]) for name in "ab"]
    with pytest.raises(InputError, match=r"b.jsonl, line 1: .* an answer, in .*a.jsonl, line 1"):
        import_trajectories(paths, tmp_path / "run")


def test_scores_need_no_text_and_a_missing_parent_is_counted(tmp_path):
    rows = [{"problem": "p", "seed": 0, "id": index, "parent_id": 9, "score": index} for index in (1, 2)]
    run = import_trajectories(write_rows(tmp_path / "t.jsonl", rows), tmp_path / "run")
    assert read_answers(run, "step", "grade_score") == [(1, 1), (1, 2)]
    assert "The parent is missing for 2 answers" in get_notes(run)


@pytest.mark.parametrize("score", [float("-inf"), "-Inf", float("nan")])
def test_failed_program_has_no_score(tmp_path, score):
    path = write_rows(tmp_path / "t.jsonl", [make_row(1, score=score), make_row(2, score=-1e300)])
    assert read_answers(import_trajectories(path, tmp_path / "run"), "grade_score") == [(None,), (-1e300,)]


def test_non_answer_is_not_incorrect(tmp_path):
    path = write_rows(tmp_path / "t.jsonl", [make_row(1, correct=False, finish_reason="content_filter")])
    assert read_answers(import_trajectories(path, tmp_path / "run"), "correct", "grade_score") == [
        (None, None)
    ]


def test_states_of_uneven_size_with_one_parent_each_are_a_tree(tmp_path):
    rows = [make_row(1), make_row(2, parents=[0]), make_row(2, slot=1, parents=[0]), make_row(3, parents=[1])]
    run = import_trajectories(write_rows(tmp_path / "t.jsonl", rows), tmp_path / "run")
    assert [experiment.is_tree for experiment in run.manifest.job.experiments] == [True]
    assert "order of generation is unknown for 1 tree" in get_notes(run)


def test_mix_is_recognised_and_its_primary_can_be_changed(tmp_path):
    rows = [make_node(1, None, model="a"), make_node(2, 1, model="b"), make_node(3, 2, model="b")]
    path, out, columns = write_rows(tmp_path / "t.jsonl", rows), tmp_path / "run", {"drawn": "model"}
    with pytest.raises(InputError, match=r"line 2: .* add --column drawn=model"):
        import_trajectories(path, out)
    assert "a+b is a mix of 2 models. Its primary is b" in get_notes(import_trajectories(path, out, columns))

    job = import_trajectories(path, out, columns, primary="a", analysis={"eps0": 0.2}).manifest.job
    assert (job.mixes["a+b"].models, job.analysis.eps0) == (("a", "b"), 0.2)
    with pytest.raises(InputError, match="Choose from 'a', 'b'"):
        import_trajectories(path, out, columns, primary="c")


def test_shinka_database_is_read_without_its_copies(tmp_path):
    response = {"input_tokens": 10, "output_tokens": 5, "thinking_tokens": 2}
    usage = {"model_name": "m", "api_costs": 0.5, "embed_cost": 0.25, "llm_result": response}
    programs = [
        ("initial", None, 0, 3.0, True, {}),
        ("copy", None, 0, 1.0, True, {"_is_island_copy": True, "_original_program_id": "initial"}),
        ("a", "copy", 1, 2.0, True, usage),
        ("spawn", None, 1, 2.0, True, usage | {"_spawned_from_program_id": "a"}),
        ("b", "spawn", 2, 0.0, False, usage | {"metric": float("nan"), "model_name": "host/n"}),
    ]
    (directory := tmp_path / "packing").mkdir()
    with closing(sqlite3.connect(directory / "programs.sqlite", autocommit=True)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute(
            "CREATE TABLE programs (id, parent_id, generation, combined_score, correct, metadata, "
            "code DEFAULT '// EVOLVE-BLOCK-START', language DEFAULT 'python', island_idx)"
        )
        connection.executemany(
            "INSERT INTO programs (id, parent_id, generation, combined_score, correct, metadata) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            [(*program[:-1], json.dumps(program[-1])) for program in programs],
        )
    run = import_trajectories(directory, tmp_path / "run")

    assert set(read_answers(run, "text")) == {("```text\n// EVOLVE-BLOCK-START\n```",)}
    assert read_answers(
        run, "problem", "given_parent_id", "grade_score", "given_output_tokens", "given_cost"
    ) == [
        ("packing", None, 2.0, 7, 0.75),
        ("packing", "a", None, 7, 0.75),
    ]
    assert run.manifest.job.mixes["m+n"].models == ("host/n", "m")
    assert "Left out 2 copied programs" in get_notes(run)
    assert "No program for packing (seed 0) beat the initial program. That scored 3," in get_notes(run)
    assert [path.name for path in directory.iterdir()] == ["programs.sqlite"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.eval", "truncated", "log.eval cannot be read as output of inspect_ai"),
        ("programs.sqlite", "truncated" * 100, "programs.sqlite cannot be read as output of ShinkaEvolve"),
        ("trace.jsonl", '{"child_id": 1, "parent_metrics": {}, "child_metrics": {', "line 1 .* OpenEvolve"),
        ("notes.md", "Nothing.", "contains no table and no output"),
    ],
)
def test_damaged_output_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        import_trajectories(tmp_path, tmp_path / "run")
