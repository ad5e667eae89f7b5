import json

import pytest

from tts_async.datasets.problem import Problem
from tts_async.graders.arc import Arc

ONE_GRID, TWO_GRIDS = [[[1, 0], [2, 3]]], [[[1, 0], [2, 3]], [[4]]]


def is_graded_correct(reply, grids, finish_reason="stop"):
    final = Arc().extract(reply, finish_reason)
    return bool(final) and Arc().is_correct(final, Problem("arc", "1", "?", json.dumps(grids)))


@pytest.mark.parametrize(
    ("reply", "grids"),
    [
        ("<answer>[[[1, 0], [2, 3]]]</answer>", ONE_GRID),
        ("<answer>[[1, 0], [2, 3]]</answer>", ONE_GRID),
        ("<answer>\n```json\n[\n [1,0],\n [2,3],\n]\n```\n</answer>", ONE_GRID),
        ('<answer>[{"output": [[1, 0], [2, 3]]}]</answer>', ONE_GRID),
        ("<answer>\n1 0\n2 3\n</answer>", ONE_GRID),
        ("<answer>\n10\n23\n</answer>", ONE_GRID),
        ("<answer>[[9]]</answer> No, wait: <answer>[[1,0],[2,3]]</answer>", ONE_GRID),
        ("<answer>[[1,0],[2,3]]</answer>\n<answer>[[1,0],[2,3]]</answer>", ONE_GRID),
        (r"\boxed{[[1,0],[2,3]]}", ONE_GRID),
        ("The input is [[9]]. The output:\n```json\n[[[1,0],[2,3]]]\n```", ONE_GRID),
        ("<answer>[[[1,0],[2,3]], [[4]]]</answer>", TWO_GRIDS),
        ("<answer>\nTest 1:\n1 0\n2 3\n\nTest 2:\n4\n</answer>", TWO_GRIDS),
        ("<answer>[[1,0],[2,3]]</answer>\n**Test 2:**\n<answer>[[4]]</answer>", TWO_GRIDS),
    ],
)
def test_grids_are_parsed_in_common_formats(reply, grids):
    assert is_graded_correct(reply, grids)
    assert json.loads(Arc().extract(reply, "stop")) == grids


@pytest.mark.parametrize(
    "answer",
    ["[[1,0],[2,3]]", "[[[4]], [[1,0],[2,3]]]", "[[[1,0,2,3]], [[4]]]", "[[[10],[23]], [[4]]]", "no idea"],
)
def test_inexact_grids_are_incorrect(answer):
    assert not is_graded_correct(f"<answer>{answer}</answer>", TWO_GRIDS)


def test_truncated_reply_has_no_unmarked_answer():
    assert not is_graded_correct("Perhaps [[1,0],[2,3]]", ONE_GRID, "length")


def test_published_solutions_are_correct_only_if_unchanged(shared):
    files = list((shared / "data/arc_agi_1/evaluation").glob("*.json"))
    assert len(files) == 400
    for file in files:
        gold = [pair["output"] for pair in json.loads(file.read_text())["test"]]
        altered = json.loads(json.dumps(gold))
        altered[-1][-1][-1] = (altered[-1][-1][-1] + 1) % 10
        assert is_graded_correct(f"<answer>{json.dumps(gold)}</answer>", gold)
        assert not is_graded_correct(f"<answer>{json.dumps(altered)}</answer>", gold)
