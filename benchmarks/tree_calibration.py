"""The share of reports with a false claim, on imported trees that have selection but no attractor."""

import argparse
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from benchmarks.calibration import disable_fsync
from benchmarks.score_designs import import_analyzed_run

_PROGRAM_COUNT = 6
CASES: dict[str, dict[str, Any]] = {
    "8 problems of 2 trees": {"problem_count": 8, "seed_count": 2},
    "8 problems of 2 trees, survivors only": {"problem_count": 8, "seed_count": 2, "kept_share": 0.5},
    "1 problem of 8 trees": {"problem_count": 1, "seed_count": 8},
}


def generate_trees(
    rng: random.Random,
    *,
    problem_count: int,
    seed_count: int,
    answer_count: int = 40,
    copy_probability: float = 0,
    kept_share: float = 1,
) -> list[dict[str, Any]]:
    """Return the rows of trees of unequal size, in which each parent is the best of three earlier answers.

    An answer copies its parent with `copy_probability`, and is otherwise an independent sample. It is one of
    six programs, which sets its mean score. Only the best `kept_share` of each tree is returned.
    """
    rows = []
    for problem in range(problem_count):
        weights = [rng.expovariate(1) for _ in range(_PROGRAM_COUNT)]
        for seed in range(seed_count):
            tree: list[dict[str, Any]] = []
            for index in range(rng.randint(answer_count // 2, answer_count)):
                parent = max(rng.choices(tree, k=3), key=lambda row: row["score"]) if tree else None
                (final,) = rng.choices(range(_PROGRAM_COUNT), weights)
                if parent and rng.random() < copy_probability:
                    final = parent["cluster"]
                tree.append(
                    {"problem": problem, "seed": seed, "id": index, "parent_id": parent and parent["id"]}
                    | {"step": index, "text": f"```python\nWEIGHT = {final}\n```", "cluster": final}
                    | {"score": final + rng.gauss(0, 1)}
                )
            rows += sorted(tree, key=lambda row: -row["score"])[: round(kept_share * len(tree))]
    return rows


def list_false_claims(case_name: str, trial: int) -> list[str]:
    """Return the claims that assert a difference in the report on trial number `trial` of a case."""
    rows = generate_trees(random.Random(f"{case_name} {trial}"), **CASES[case_name])
    with TemporaryDirectory() as directory:
        run = import_analyzed_run(Path(directory), pl.DataFrame(rows, infer_schema_length=None))
        claims = run.result("claims")
    assert {"memory", "late_improvement"} <= set(claims["claim"])
    return claims.filter(pl.col("verdict").is_in(["higher", "lower"]))["claim"].to_list()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reports", type=int, default=100, help="the number of reports for each case")
    report_count = parser.parse_args().reports
    disable_fsync()
    print("| Trees | Reports with a false claim (target: 5%) |\n|---|---|")
    for name in CASES:
        false_count = sum(bool(list_false_claims(name, trial)) for trial in range(report_count))
        print(f"| {name} | {false_count} of {report_count} |", flush=True)


if __name__ == "__main__":
    main()
