import json
import random
from pathlib import Path

import polars as pl
import pytest

from benchmarks.tree_calibration import generate_trees, list_false_claims
from tts_async.pipeline.importing.stage import import_trajectories
from tts_async.pipeline.report.caveats import collect_notices
from tts_async.pipeline.report.findings.attractors import describe_hit_rate
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.summary import summarize_run
from tts_async.pipeline.runner import run_stages

CASES_DIRECTORY = Path(__file__).parents[2] / "cases"


def generate_rows(case):
    """Yield the answers of `case` as rows. Its parents are indices into the group, and become slots."""
    steps, slots = case["steps"], case["slots"]
    for index, cluster in enumerate(case["clusters"]):
        yield {
            "benchmark": str(case["id"]),
            "problem": "p",
            "seed": index // (steps * slots),
            "step": index // slots % steps,
            "slot": index % slots,
            "parents": [parent % slots for parent in case["parents"][index]],
            "text": "" if cluster is None else "An answer.",
            "cluster": cluster,
            "correct": case["correct"][index],
        }


async def import_and_analyze(rows, directory):
    pl.DataFrame(rows, infer_schema_length=None).write_ndjson(directory / "t.jsonl")
    import_trajectories(directory / "t.jsonl", directory / "run")
    result = await run_stages(directory / "run", "analyze")
    assert result.incomplete_error is None
    return result.run


@pytest.mark.slow
async def test_imported_clusters_reproduce_reference_counts(tmp_path):
    cases = [json.loads(line) for line in (CASES_DIRECTORY / "attractors.jsonl").read_text().splitlines()]
    run = await import_and_analyze([row for case in cases for row in generate_rows(case)], tmp_path)

    metrics = {(row["benchmark"], row["metric"]): row for row in run.metrics().iter_rows(named=True)}
    for case in cases:
        hit, attractors, correctness = (
            metrics.get((str(case["id"]), name), {"count": 0, "n": 0})
            for name in ("hit_by_4", "different_attractors", "different_correctness")
        )
        assert case["counts"] == {
            "trajectories": hit["n"],
            "hit_by_4": hit["count"],
            "pairs": attractors["n"],
            "different_attractors": attractors["count"],
            "different_correctness": correctness["count"],
        }, case["id"]


async def test_attractor_is_found_in_uneven_chains_without_gold(tmp_path):
    lengths = {7: 30, 42: 24, 1234: 18}
    rows = [
        {"problem": "p", "seed": seed, "step": step, "text": f"Try {step}.", "embedding": vector}
        for (seed, length), start in zip(
            lengths.items(), ([1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]), strict=True
        )
        for step, vector in enumerate([start] * 2 + [[0, 0, 0, 5]] * (length - 2))
    ]
    run = await import_and_analyze(rows, tmp_path)

    assert run.result("trajectories").sort("seed").select("seed", "entry_step").rows() == [
        (seed, 3) for seed in lengths
    ]
    assert not {"coverage", "accuracy"} & set(run.metrics()["metric"])


async def test_chains_linked_by_id_give_the_same_metrics_as_steps(tmp_path):
    rows = [
        {"problem": "p", "seed": seed, "text": "An answer.", "cluster": min(step, seed), "correct": step > 4}
        | {"step": step, "id": step, "parent_id": step - 1 or None}
        for seed in (1, 2, 3)
        for step in range(1, 13)
    ]
    metrics = []
    for omitted_column in ("step", "parent_id"):
        (directory := tmp_path / omitted_column).mkdir()
        run = await import_and_analyze(pl.DataFrame(rows).drop(omitted_column).to_dicts(), directory)
        metrics.append(run.metrics())
    assert metrics[0].height > 0
    assert metrics[0].equals(metrics[1])


def get_claim(run, name):
    return run.result("claims").filter(claim=name).row(0, named=True)


async def test_tree_is_analysed_in_order_of_generation_with_its_tokens(tmp_path):
    # The second root is generated last, and is the only correct answer.
    parent_ids = [None, *range(18), None]
    rows = [
        {
            "problem": "p",
            "seed": 0,
            "id": index,
            "parent_id": parent_id,
            "text": "An answer.",
            "cluster": index,
        }
        | {"correct": index == 19, "output_tokens": 10, "cost": 0.5}
        for index, parent_id in enumerate(parent_ids)
    ]
    run = await import_and_analyze(rows, tmp_path)

    curve = run.result("curves").filter(curve="coverage_by_tokens").sort("x")
    assert curve.select("x", "value").rows()[-2:] == [(190, 0), (200, 1)]
    assert run.result("groups")["states_searched"].item() == 20
    assert run.result("usage").select("input_tokens", "output_tokens", "cost").rows() == [(None, 200, 10)]
    assert not {"accuracy", "stuck_rate"} & set(run.metrics()["metric"])
    assert "hit_by_4" in run.metrics()["metric"] and describe_hit_rate(Results(run)) is None
    assert "It requires two seeds for a problem" in " ".join(summarize_run(run).sentences)


async def test_single_tree_reports_the_attempt_of_its_best_score(tmp_path):
    rows = [
        {"problem": "p", "seed": 0, "id": index, "parent_id": 0 if index else None, "score": score}
        for index, score in enumerate([None, 1, 2, 0, 5, 3, 5.0000001, None])
    ]
    run = await import_and_analyze(rows, tmp_path)

    text = " ".join(summarize_run(run).sentences)
    assert (
        "attempt 5 of 8 was the first to come within 0.01% of the best score. The second half added 3."
        in text
    )


def test_notes_in_the_report_omit_the_parent_directories(tmp_path):
    (directory := tmp_path / "logs").mkdir()
    (directory / "t.csv").write_text("problem,seed,step,score\np,0,1,0.5\n")
    (directory / "notes.md").touch()

    text = " ".join(collect_notices(Results(import_trajectories(directory, tmp_path / "run"))))

    assert "1 other file in logs: 'notes.md'" in text


async def test_memory_of_trees_is_found_over_the_seeds_of_one_problem(tmp_path):
    rows = generate_trees(
        random.Random(0), problem_count=1, seed_count=31, answer_count=30, copy_probability=0.5
    )
    run = await import_and_analyze(rows, tmp_path)

    claim = get_claim(run, "memory")
    assert (claim["verdict"], claim["problems"]) == ("higher", 31)
    assert 0.35 < claim["low"] < 0.5 < claim["high"] < 0.65
    assert "hold only for that problem" in " ".join(summarize_run(run).sentences)


@pytest.mark.slow
def test_selection_alone_gives_no_claim():
    assert (
        sum(bool(list_false_claims("8 problems of 2 trees, survivors only", trial)) for trial in range(6))
        <= 1
    )


@pytest.mark.slow
@pytest.mark.parametrize(("copy_probability", "verdict"), [(0, "within_noise"), (0.7, "higher")])
async def test_prose_in_chains_of_unequal_length_has_text_memory(tmp_path, copy_probability, verdict):
    rng, rows = random.Random(1), []
    words = ["river", "stone", "cloud", "forest", "window", "candle", "garden", "bridge", "winter", "harbour"]
    for problem in range(8):
        for seed in range(3):
            for step in range(rng.randint(6, 19)):
                is_copy = step and rng.random() < copy_probability
                text = rows[-1]["text"] if is_copy else " ".join(rng.choices(words, k=6))
                rows.append({"problem": problem, "seed": seed, "step": step, "text": text})
    run = await import_and_analyze(rows, tmp_path)

    claim = get_claim(run, "text_memory")
    assert claim["verdict"] == verdict
    assert claim["value"] == pytest.approx(copy_probability, abs=0.1)


async def test_imported_mix_is_compared_with_its_primary(tmp_path):
    rows = [
        {"problem": problem, "seed": 0, "step": step, "model": setting, "drawn": model, "text": "An answer."}
        | {"correct": setting == "both", "cluster": 0}
        for problem in range(8)
        for setting, models in {"both": "bab", "a": "aaa"}.items()
        for step, model in enumerate(models)
    ]
    run = await import_and_analyze(rows, tmp_path)

    assert run.manifest.job.mixes["both"].models == ("a", "b")
    assert get_claim(run, "mix_accuracy")["verdict"] == "higher"


async def test_programs_that_change_only_a_comment_repeat(tmp_path):
    rows = [
        {"problem": "p", "seed": seed, "step": step}
        | {"text": f'```python\ndef f():\n    """Try {step}."""\n    return "#{seed}"  # {step}\n```'}
        for seed in range(3)
        for step in range(6)
    ]
    run = await import_and_analyze(rows, tmp_path)

    assert run.answers().collect()["canonical"].n_unique() == 3
    assert run.metrics().filter(metric="repeat")["value"].item() == 1
