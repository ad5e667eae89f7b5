"""Shuffling must not change what an option means, or the prompts of a stored run."""

import pytest

from tts_async.config.benchmark import Benchmark
from tts_async.datasets import problem_file
from tts_async.datasets.loader import load_problems
from tts_async.datasets.multiple_choice import OPTION_LETTERS

CSV = """Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3
Metal?,All of the above,Iron,Zinc,Tin
Bird?,Wren,None of the above,Moth,All of the above
Tree?,Both B and C,Oak,Elm,Bat
"""


def test_shuffled_options_keep_their_meaning(tmp_path):
    (path := tmp_path / "p.csv").write_text(CSV)
    first_options = set()
    for seed in range(10):
        metal, bird, tree = problems = load_problems("b", Benchmark(path=str(path), shuffle_seed=seed))
        assert metal.choices[-1] == "All of the above"
        assert bird.choices[2:] == ("All of the above", "None of the above")
        assert tree.choices == ("Both B and C", "Oak", "Elm", "Bat")
        correct_texts = [problem.choices[OPTION_LETTERS.index(problem.gold)] for problem in problems]
        assert correct_texts == ["All of the above", "Wren", "Both B and C"]
        first_options.add(bird.choices[0])
    assert first_options == {"Wren", "Moth"}


@pytest.mark.slow
async def test_stored_run_keeps_its_option_order(harness, monkeypatch):
    (harness.directory / "p.csv").write_text(CSV)
    harness.write_job(experiment='method = "direct"')
    harness.edit_job("problems.jsonl", "p.csv")
    with monkeypatch.context() as patch:  # As an earlier release could have ordered them.
        patch.setattr(problem_file, "shuffle_options", lambda *_: [2, 0, 3, 1])
        stored_problems = (await harness.run_job("grade")).run.read_problems()
    assert (await harness.run_job("grade")).run.read_problems() == stored_problems
    assert harness.server.requests == []
