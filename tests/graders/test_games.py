import ast
import inspect
import json
import textwrap
from functools import cache

import pytest

from tts_async.datasets.problem import Problem
from tts_async.graders import games
from tts_async.graders.games import Games

reasoning_gym = pytest.importorskip("reasoning_gym")
TASKS = sorted(set(reasoning_gym.factory.DATASETS) - {"composite"})


@cache
def create_entry(task):
    return reasoning_gym.create_dataset(task, size=1, seed=1)[0]


def is_graded_correct(answer, task, entry):
    problem = Problem(
        "games", "1", "?", entry["answer"], True, json.dumps({"task": task, "entry": entry}, default=str)
    )
    return Games().is_correct(Games().extract(f"<answer>\n{answer}\n</answer>", "stop"), problem)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_task_accepts_only_gold_without_running_code(task, tmp_path):
    entry = create_entry(task)
    if entry["answer"] is not None:
        assert is_graded_correct(entry["answer"], task, entry)
    for invalid_answer in (
        "junk",
        "nan",
        "[1]",
        '[{"a": "move(a, b)"}]',
        f"open({str(tmp_path / 'marker')!r}, 'w')",
    ):
        assert not is_graded_correct(invalid_answer, task, entry)
    assert not (tmp_path / "marker").exists()


def test_scorers_using_eval_are_listed():
    def has_eval_call(dataset):
        tree = ast.parse(textwrap.dedent(inspect.getsource(dataset.score_answer)))
        return any(isinstance(node, ast.Name) and node.id in ("eval", "exec") for node in ast.walk(tree))

    tasks_using_eval = {
        task for task, (dataset, _) in reasoning_gym.factory.DATASETS.items() if has_eval_call(dataset)
    }
    # The scorer of number_sorting is replaced by a strict rule.
    assert tasks_using_eval == games._TASKS_USING_EVAL | {"number_sorting"}


@pytest.mark.parametrize(
    ("task", "metadata", "gold", "correct_answer", "incorrect_answers"),
    [
        (
            "puzzle24",
            {"numbers": [6, 4, 4, 4]},
            "",
            "(4 / 4) * 4 * 6",
            ["6*4*1*1", "24", "6*4+4//4", "6*4*4**4"],
        ),
        ("puzzle24", {"numbers": [3, 3, 8, 8]}, "", "8/(3-8/3)", ["8*3+3/8", "8*3/(8-8)"]),
        ("countdown", {"numbers": [99, 98, 9], "target": 891}, "", None, ["891", "99*9", "99*9+0*98"]),
        ("countdown", {"numbers": [2, 3, 4], "target": 10}, "", "4 + 3*2", ["2*5", "2*3+4 = 10", "2**3+4"]),
        ("coin_flip", {}, "0.3125", "5/16", ["0", "0.3", "0.3126", "1e999999999"]),
        ("game_of_life_halting", {}, "True", "true", ["False"]),
        ("game_of_life", {}, "[[0,1]]", "[[0, 1]]", ["[[0,1,1]]"]),
        ("gsm_symbolic", {}, "1500", "$1,500", ["-1500"]),
        ("number_format", {"solution": 1000.005}, "1000.005", "1.000005e+03", ["1000.001"]),
        ("number_sorting", {}, "['1.5', '2']", "[1.5, 2]", ["[1, 2]"]),
    ],
)
def test_strict_rules_reject_false_positives(task, metadata, gold, correct_answer, incorrect_answers):
    entry = {"question": "?", "answer": gold, "metadata": metadata}
    assert correct_answer is None or is_graded_correct(correct_answer, task, entry)
    assert [answer for answer in incorrect_answers if is_graded_correct(answer, task, entry)] == []


def test_tasks_without_gold_are_graded_by_rules():
    rush_hour = {"answer": None, "metadata": {"board_config": "ooooooooooooAAoBooooo" + "Boo" + "o" * 12}}
    assert is_graded_correct("B+1 A+4", "rush_hour", rush_hour)
    assert not is_graded_correct("B+1 A+1", "rush_hour", rush_hour)
    boxnet = {"answer": None, "metadata": {"initial_state": {"0.5_0.5": ["box_red", "target_red"]}}}
    assert is_graded_correct(
        '```json\n[{"Agent[0.5, 0.5]": "move(box_red, target_red)"}]\n```', "boxnet", boxnet
    )
    assert not is_graded_correct("[]", "boxnet", boxnet)


def test_broken_entry_raises():
    with pytest.raises(KeyError):
        is_graded_correct("[]", "boxnet", {"answer": None, "metadata": {}})


def test_word_ladder_accepts_any_word_length():
    entry = {"answer": "STONE,STORE", "metadata": {"start_word": "STONE", "end_word": "STORE"}}
    assert is_graded_correct("stone, store", "word_ladder", entry)


@pytest.mark.parametrize("task", ["sudoku", "futoshiki", "n_queens", "maze"])
def test_markup_and_indentation_are_ignored(task):
    entry = create_entry(task)
    gold = entry["answer"]
    for formatted in (gold.replace("\n", "  \n"), textwrap.indent(gold, "  "), f"**{gold}**", f"`{gold}`"):
        assert is_graded_correct(formatted, task, entry)


def test_partial_credit_is_incorrect():
    entry = create_entry("sudoku")
    assert not is_graded_correct(
        entry["answer"][:-1] + str(int(entry["answer"][-1]) % 9 + 1), "sudoku", entry
    )
