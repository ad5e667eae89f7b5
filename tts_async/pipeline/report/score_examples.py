"""The summary screen's charts of single trajectories: the best score, plateaus and model switches."""

from dataclasses import dataclass

import polars as pl

from tts_async.config.job import STALL_STATES
from tts_async.pipeline.report.explorer.improvements import find_improvements
from tts_async.pipeline.report.explorer.trajectories import read_graded_answers
from tts_async.pipeline.report.formatting import format_score, truncate_middle
from tts_async.pipeline.report.links import build_screen_url
from tts_async.pipeline.report.results import Results, Row, get_label
from tts_async.store.schemas import EXPERIMENT_COLUMNS, TRAJECTORY_COLUMNS

_MAX_EXAMPLES = 6
_MAX_NAME_LENGTH = 30


@dataclass(frozen=True)
class ScoreExample:
    """One trajectory. Its coordinates are in percent of the plot, from the top left corner."""

    title: str
    experiment: str
    url: str  # Its last improvement in the explorer.
    first_score: str
    best_score: str
    attempt_count: int
    is_ordered_by_depth: bool
    path: str  # In the format of an SVG path.
    plateaus: list[tuple[float, float]]  # The start and width of each.
    switches: list[tuple[float, float]]


def build_score_examples(results: Results) -> list[ScoreExample]:
    """Return a few finished, scored trajectories, which are chosen without regard to their scores."""
    if not (trajectories := _select_trajectories(results)):
        return []
    is_selected = pl.any_horizontal(map(_match_trajectory, trajectories))
    answers = read_graded_answers(results.run, results, is_selected)
    improvements = find_improvements(answers)
    return [
        _build_example(results, trajectory, answers.filter(_match_trajectory(trajectory)), rows)
        for trajectory in trajectories
        if (rows := improvements.filter(_match_trajectory(trajectory)).to_dicts())
    ]


def _select_trajectories(results: Results) -> list[Row]:
    """Return the first trajectories by seed and by the run's order of problems, alternating experiments."""
    labels = [
        get_label(row) for row in results.sequential_experiments if results.get_metric(row, "best_score")
    ]
    if not labels:
        return []
    experiments = pl.DataFrame(labels, list(EXPERIMENT_COLUMNS), orient="row").with_row_index("experiment")
    has_curve = pl.col("best_score").is_not_null() & (pl.col("answers") > STALL_STATES)
    with results.scan_table("trajectories") as trajectories:
        return (
            trajectories.filter("finished", has_curve)
            .join(experiments.lazy(), on=EXPERIMENT_COLUMNS)
            .join(results.get_table("sample").lazy(), on=["benchmark", "problem"])
            .sort("seed", "rank")
            .sort(pl.int_range(pl.len()).over("experiment"), "experiment")
            .head(_MAX_EXAMPLES)
            .collect()
            .to_dicts()
        )


def _match_trajectory(trajectory: Row) -> pl.Expr:
    return pl.all_horizontal(pl.col(column) == trajectory[column] for column in TRAJECTORY_COLUMNS)


def _build_example(
    results: Results, trajectory: Row, answers: pl.DataFrame, improvements: list[Row]
) -> ScoreExample:
    first, last = improvements[0], improvements[-1]
    score_range = last["grade_score"] - first["grade_score"]

    def scale_x(attempts: float) -> float:
        return round(100 * attempts / max(1, answers.height - 1), 2)

    def locate(row: Row) -> tuple[float, float]:
        y = (last["grade_score"] - row["grade_score"]) / score_range if score_range else 0
        return scale_x(row["attempt"] - 1), round(100 * y, 1)

    # Of many improvements, most fall on one point.
    (start_x, start_y), *corners = dict.fromkeys(map(locate, improvements))
    is_tree = any(item.is_tree and item.label == get_label(trajectory) for item in results.job.experiments)
    position = {name: last[name] for name in (*TRAJECTORY_COLUMNS, "step", "slot")}
    return ScoreExample(
        title=f"Seed {trajectory['seed']}, {truncate_middle(trajectory['problem'], _MAX_NAME_LENGTH)}",
        experiment=results.format_title(trajectory),
        url=build_screen_url("problem", **position),
        first_score=format_score(first["grade_score"], digit_count=6),
        best_score=format_score(trajectory["best_score"], digit_count=6),
        attempt_count=answers.height,
        is_ordered_by_depth=is_tree and answers["generation_index"].has_nulls(),
        path=f"M{start_x} {start_y}{''.join(f'H{x}V{y}' for x, y in corners)}H100",
        plateaus=[
            (locate(row)[0], scale_x(row["plateau_length"])) for row in improvements if row["plateau_length"]
        ],
        switches=list(dict.fromkeys(locate(row) for row in improvements if row["is_switch"])),
    )
