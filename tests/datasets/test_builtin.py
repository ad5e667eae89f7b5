import json
import subprocess

import pytest

from tests.datasets import samples
from tts_async.config.benchmark import Benchmark
from tts_async.datasets import arc
from tts_async.datasets.builtin import BUILTINS
from tts_async.datasets.loader import load_problems, measure_benchmark
from tts_async.errors import InputError

SHARED_PATHS = {
    "imo_answerbench": "imo_answerbench/answerbench_v2.csv",
    "amo_bench": "amo_bench/test-00000-of-00001.parquet",
    "arc_agi_1": "arc_agi_1",
}


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def load_builtin(builtin, path=None, **settings):
    return load_problems("b", Benchmark(builtin=builtin, path=path and str(path), judge="j", **settings))


@pytest.mark.parametrize(
    ("builtin", "problem_count"), [("imo_answerbench", 400), ("amo_bench", 39), ("arc_agi_1", 400)]
)
def test_published_file_has_declared_size(shared, builtin, problem_count):
    problems = load_builtin(builtin, shared / "data" / SHARED_PATHS[builtin])
    assert len(problems) == problem_count
    assert all(problem.gold for problem in problems)
    mean_length = sum(len(problem.question) for problem in problems) / problem_count
    assert measure_benchmark(Benchmark(builtin=builtin, judge="j")) == (problem_count, round(mean_length))


def test_arc_checksum_matches_published_tasks(shared):
    assert arc.hash_tasks(shared / "data" / "arc_agi_1") == BUILTINS["arc_agi_1"].tasks_sha256


def test_corrected_imo_rows_match_first_edition(shared):
    ids = ["imo-bench-algebra-036", "imo-bench-geometry-004"]
    directory = shared / "data" / "imo_answerbench"
    corrected = load_builtin("imo_answerbench", directory / "answerbench_v2.csv", ids=ids)
    assert [problem.gold for problem in corrected] == ["$Y(x)=A+\\frac{B}{x}-x$", "4, 5"]
    assert corrected == load_builtin("imo_answerbench", directory / "answerbench.csv", ids=ids)


def test_subset_is_measured_without_download():
    assert measure_benchmark(Benchmark(builtin="reasoning_gym_games", sample=7))[0] == 7
    assert measure_benchmark(Benchmark(builtin="amo_bench", sample=70))[0] == 39
    assert measure_benchmark(Benchmark(builtin="amo_bench", ids=[1, 3]))[0] == 2


def test_amo_skips_descriptions_and_keeps_answer_type(tmp_path):
    first, _ = load_builtin("amo_bench", samples.write_amo(tmp_path))
    assert (first.id, first.gold, first.own_format) == ("1", "\\boxed{210}", True)
    assert json.loads(first.details) == {"answer_type": "number", "question_id": 1}


def test_game_without_gold_keeps_its_entry(tmp_path):
    (game,) = load_builtin("reasoning_gym_games", samples.write_games(tmp_path, 1, "boxnet", lambda n: None))
    assert (game.question, game.gold) == ("What is 40 * 7? Use <answer> tags.", None)
    entry = {"question": "What is 40 * 7?", "answer": None, "metadata": {"source_dataset": "boxnet"}}
    assert json.loads(game.details) == {"task": "boxnet", "entry": entry}


def test_arc_question_hides_test_outputs(tmp_path):
    (task,) = load_builtin("arc_agi_1", samples.write_arc(tmp_path, 1))
    assert json.loads(task.gold) == [[[1, 0]], [[7], [8]]]
    assert all(part in task.question for part in ("[[2,3]]", "[[3,2]]", "[[0,1]]", "[[5],\n[6]]", "<answer>"))
    assert "[[1,0]]" not in task.question
    assert "[7]" not in task.question


@pytest.mark.parametrize("builtin", ["amo_bench", "reasoning_gym_games", "arc_agi_1"])
def test_wrong_local_file_is_rejected(tmp_path, builtin):
    with pytest.raises(InputError, match=r"imo\.csv"):
        load_builtin(builtin, samples.write_imo(tmp_path))


@pytest.mark.slow
def test_generated_problems_follow_options_and_are_cached(monkeypatch):
    options = {"min_digits": 2, "max_digits": 2}
    problems = load_builtin("reasoning_gym", task="products", size=4, seed=3, options=options)
    monkeypatch.delattr(subprocess, "run")
    assert problems == load_builtin("reasoning_gym", task="products", size=4, seed=3, options=options)
    assert [problem.id for problem in problems] == [f"products-3-{n}" for n in range(4)]
    for problem in problems:
        left, right = json.loads(problem.details)["entry"]["metadata"]["expression"].split(" * ")
        assert (len(left), len(right), problem.gold) == (2, 2, str(int(left) * int(right)))
        assert f"{left} * {right}" in problem.question


@pytest.mark.slow
def test_larger_size_keeps_earlier_problems():
    smaller, larger = (load_builtin("reasoning_gym", task="knight_swap", size=size) for size in (2, 4))
    assert smaller == larger[:2]


@pytest.mark.slow
def test_unknown_task_error_lists_valid_tasks():
    with pytest.raises(InputError, match=r"'mazes'.*maze, "):
        load_builtin("reasoning_gym", task="mazes")
