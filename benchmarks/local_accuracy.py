"""Compare the accuracy of the small local models at a baseline commit and in the working tree."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.first_run import open_source_trees, run_command
from benchmarks.harness import format_verdict, print_table
from tts_async.store.run import open_run

MODELS = ("granite", "smollm")
# 25 independent samples of each of the 40 problems: 1,000 for each model.
JOB = """
include = ["{tree}/jobs/parts/local-models.toml"]
seeds = 1
[[experiments]]
benchmarks = ["products"]
models = {models}
method = "parallel"
population = 25
"""


def grade_samples(tree: Path) -> pl.DataFrame:
    """Return the `model`, `problem` and `correct` of each sample that the code in `tree` generates."""
    with TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "job.toml").write_text(JOB.format(tree=tree, models=list(MODELS)))
        run_command(tree, directory, "generate", "--out", "run")
        run_command(tree, directory, "grade", "run")
        return open_run(directory / "run").answers().select("model", "problem", "correct").collect()


def estimate_accuracy(samples: pl.DataFrame, model: str) -> tuple[float, float]:
    """Return the percentage of correct `samples` of `model`, and its sampling variance on these problems."""
    points = 100 * pl.col("correct").fill_null(False)
    by_problem = samples.filter(model=model).group_by("problem")
    problems = by_problem.agg(mean=points.mean(), variance=points.var() / pl.len())
    return problems["mean"].mean(), problems["variance"].sum() / problems.height**2


def main() -> None:
    with open_source_trees(__doc__) as trees:
        samples = {label: grade_samples(tree) for label, tree in trees.items()}
    rows = []
    for model in MODELS:
        (old, old_variance), (new, new_variance) = (estimate_accuracy(s, model) for s in samples.values())
        margin = 1.96 * math.sqrt(old_variance + new_variance)
        result = format_verdict("Within 3 points", abs(new - old) <= 3)
        rows.append([model, f"{old:.1f}", f"{new:.1f}", f"{new - old:+.1f} ± {margin:.1f}", result])
    header = ["Model", *samples, "Difference (95%)", "Target"]
    print_table("Accuracy in percent, on 1,000 samples of each model", header, rows)


if __name__ == "__main__":
    main()
