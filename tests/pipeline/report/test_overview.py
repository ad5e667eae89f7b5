"""The outcome chart, and the links from sentences to table rows."""

import re

import numpy as np
import polars as pl
import pytest

from benchmarks.array_runs import GOLD, AnswerArrays, build_analyzed_run, make_experiment
from tests.pipeline.report.sample_runs import (
    MIXES,
    make_analysed_run,
    make_job,
)
from tts_async.pipeline.report import overview
from tts_async.pipeline.report.artifacts import ReportArtifacts
from tts_async.pipeline.report.endings import classify_endings
from tts_async.pipeline.report.explorer.problems import build_problem_table
from tts_async.pipeline.report.findings import collect_findings
from tts_async.pipeline.report.glossary import annotate_terms
from tts_async.pipeline.report.results import Results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    def make_y2_unsolved_by_primary(_, answers):
        unsolved = (pl.col("benchmark") == "y") & (pl.col("problem") == "2") & (pl.col("model") == "a")
        return answers.with_columns(pl.col("given_correct") & ~unsolved)

    job = make_job(["a", "mix"], ["self_refine", "rsa", "parallel"], benchmarks="xy", mixes=MIXES)
    return Results(
        make_analysed_run(tmp_path_factory.mktemp("run"), job, before_analysis=make_y2_unsolved_by_primary)
    )


def test_chart_agrees_with_problem_table(results):
    chains = (
        classify_endings(results)
        .filter(method="self_refine", benchmark="x", problem="1")
        .sort("model", "seed")
    )
    assert chains["ending"].to_list() == ["stuck", "stuck", "incorrect", "incorrect", "stuck", "incorrect"]

    bars = overview.build_outcome_chart(results).panels["Self-refine"]
    table = build_problem_table(results.run, results)

    assert [round(bar.percent_by_ending["stuck"]) for bar in bars] == [67, 33]
    cells = pl.DataFrame(table["cells"]).filter(row=0, experiment=0)
    assert cells.select("seeds", "solved", "correct", "stuck", "regressed").row(0) == (3, 1, 0, 2, 1)


def test_chart_agrees_with_accuracy_for_tied_votes_and_stuck_populations(tmp_path):
    tied_vote = np.tile([GOLD, 1], (6, 1, 1, 1))
    stuck_population = np.tile([GOLD] * 3 + [1] * 9, (6, 1, 3, 1))
    study = [
        AnswerArrays(make_experiment("b", "parallel", "primary", 1, 2), tied_vote),
        AnswerArrays(make_experiment("b", "rsa", "primary", 1, 36), stuck_population),
    ]
    results = Results(build_analyzed_run(tmp_path, study))

    chart = overview.build_outcome_chart(results)

    assert [row["value"] for row in results.collect_metric("accuracy")] == [0.5, 0.25]
    assert chart.panels["Parallel"][0].percent_by_ending == {"correct": 50, "incorrect": 50}
    assert chart.panels["RSA"][0].percent_by_ending == {"stuck": 100}
    assert chart.max_stuck_correct_percent == 25


def test_truncated_question_ends_in_ellipsis(tmp_path):
    def lengthen_questions(writer, answers):
        problems = pl.read_parquet(writer.directory / "problems.parquet")
        writer.replace_table("problems", problems.with_columns(question=pl.Series(["a" * 280, "b" * 281])))
        return answers

    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1", "2"], before_analysis=lengthen_questions)

    table = str(build_problem_table(run, Results(run)))
    assert "b" * 280 + "…" in table and "a…" not in table


def test_two_state_stall_is_not_stuck(tmp_path):
    def truncate_to_four_states(writer, answers):
        writer.replace_table(
            "plan", pl.read_parquet(writer.directory / "plan.parquet").with_columns(states=4, answers=4)
        )
        return answers.filter(pl.col("step") <= 4)

    trajectories = classify_endings(
        Results(
            make_analysed_run(tmp_path, make_job(["a"]), ids=["1"], before_analysis=truncate_to_four_states)
        )
    )

    assert set(trajectories["ending"]) == {"incorrect"}


def test_solved_counts_link_to_problems(results):
    links = ReportArtifacts(results).charts["solved_by"].links
    table = build_problem_table(results.run, results)

    assert [(title, link.text) for title, panel_links in links.items() for link in panel_links] == [
        ("y · Self-refine", "Only mix: 1"),
        ("y · RSA (N=4 K=2)", "Only mix: 1"),
    ]
    assert {tuple(pair["only_this"]) for pair in table["pairs"]} == {(), ("2",)}
    for row in results.get_rows("solved"):
        assert (len(row["only_this_ids"]), len(row["only_other_ids"])) == (
            row["only_this"],
            row["only_other"],
        )


def test_links_point_to_quoted_numbers(results):
    rows = {
        f"#{row_id}": row
        for name, table in ReportArtifacts(results).tables.items()
        for row_id, row in zip(table.build_row_ids(name), table.rows, strict=True)
    }
    linked_sentences = [
        (f"{finding.statement} {finding.evidence}", link)
        for finding in collect_findings(results)
        for link in finding.sources
    ]

    assert len(linked_sentences) > 12
    for sentence, link in linked_sentences:
        values = [
            cell.csv_values[""]
            for cell in rows[link.url.partition("/")[0]].values()
            if cell and cell.csv_values
        ]
        percentages = [abs(100 * value) for value in values if isinstance(value, float)]
        formatted_values = {
            text for value in percentages for text in (f"{round(value, 1):.1f}", str(round(value)))
        }
        assert formatted_values & set(re.findall(r"\d+(?:\.\d)?(?=%| points)", sentence)), (sentence, link)


def test_glossary_annotates_first_use_only():
    html = annotate_terms("<b>An attractor</b>, two attractors & a seed", preceding_text="Seeds")

    assert re.sub(r' title=".*?"', "", html) == (
        '&lt;b&gt;An <span class="term" role="button" tabindex="0">attractor</span>&lt;/b&gt;, '
        "two attractors &amp; a seed"
    )
