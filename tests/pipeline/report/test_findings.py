"""The findings and the terminal summary, from hand-written analysis results."""

import subprocess
import sys

import pytest

from tests.pipeline.report.sample_runs import MIXES, make_claim, make_job, make_metric, make_run_with_results
from tts_async.methods.registry import BUILTIN_METHODS
from tts_async.pipeline.report.findings import collect_findings
from tts_async.pipeline.report.formatting import format_method
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.summary import summarize_run

MIX_JOB = make_job(["mix", "a"], mixes=MIXES)
STUCK_METRICS = [make_metric("hit_by_4", 0.6), make_metric("stalled", 0.25), make_metric("repeat", 0.8)]


def get_answers(run):
    return [finding.answer for finding in collect_findings(Results(run)) if finding.question]


def find_finding(run, text):
    return next(finding for finding in collect_findings(Results(run)) if text in finding.statement)


def test_headlines_state_estimate_interval_and_control(tmp_path):
    rows = [
        make_claim("stuck_rate", 0.6, None, models=["a"]),
        make_claim("stuck_rate_independent", 0.2, None),
        make_claim("memory", 0.8, "higher", models=["a"]),
        make_claim("mix_accuracy", 0.2, "higher"),
    ]

    assert summarize_run(make_run_with_results(tmp_path, MIX_JOB, claims=rows)).sentences == [
        "How many trajectories got stuck? 60%.",
        "  With a, 60.0% (30.0 to 90.0) ended stuck on an incorrect answer; independent samples would "
        "give 20.0%.",
        "Do answers depend on the earlier ones? Yes.",
        "  With a, memory is 80.0% (40.0 to 120.0); independent answers would give 0%.",
        "Did mixing models help? Yes, in accuracy.",
        "  Accuracy is 20.0% with mix and 0.0% with a alone: +20.0 points (+10.0 to +30.0).",
    ]


@pytest.mark.parametrize(
    ("verdicts", "answer"),
    [
        ({}, "This run cannot tell."),
        ({"coverage": "within_noise", "memory": "higher"}, "This run cannot tell."),
        ({"accuracy": "higher", "coverage": "lower"}, "It raised accuracy and lowered coverage."),
        ({"accuracy": "lower", "coverage": "higher"}, "No. It lowered accuracy."),
        ({"coverage": "higher"}, "Not shown: restarting or guessing could explain its higher coverage."),
        ({"coverage": "higher", "coverage_beyond_chance": "higher"}, "Yes, in coverage."),
        ({"memory": "lower"}, "Not shown: it led to different answers, but not clearly to correct ones."),
    ],
)
def test_mixing_answer_follows_verdicts(tmp_path, verdicts, answer):
    rows = [
        make_claim(f"mix_{name}", -0.2 if verdict == "lower" else 0.2, verdict)
        for name, verdict in verdicts.items()
    ]

    assert get_answers(make_run_with_results(tmp_path, MIX_JOB, claims=rows))[-1] == answer


def test_run_without_sequential_method_or_mix_has_no_headline(tmp_path):
    assert get_answers(make_run_with_results(tmp_path, make_job(["a"], ["parallel"]))) == []


def test_each_claim_has_its_own_basis(tmp_path):
    rows = [make_claim("mix_accuracy", 0.2, "higher", experiments=3), make_claim("mix_memory", -0.2, "lower")]

    evidence = find_finding(make_run_with_results(tmp_path, MIX_JOB, claims=rows), "Accuracy").evidence

    assert "primary model”: 3 experiments on" in evidence and "model”: 1 experiment on" in evidence


@pytest.mark.parametrize(("memory_bound", "is_narrowing"), [(0.05, True), (0.5, False)])
def test_narrowing_requires_memory_too_low_to_explain_repeat(tmp_path, memory_bound, is_narrowing):
    rows = [make_claim("memory", 0.0, "within_noise", high=memory_bound), make_claim("repeat", 0.3, "higher")]

    finding = find_finding(make_run_with_results(tmp_path, MIX_JOB, claims=rows), "repeat metric")

    assert ("narrows" in finding.statement) == is_narrowing


def test_hit_rate_includes_later_hits(tmp_path):
    curve = [{"curve": "hit_by_state", "x": x, "value": value} for x, value in ((4, 0.0), (30, 0.6))]
    run = make_run_with_results(tmp_path, MIX_JOB, metrics=[make_metric("hit_by_4", 0.0)], curves=curve)

    assert (
        "0.0% of trajectories were in an attractor by state 4, and 60.0% by state 30."
        in find_finding(run, "attractor").statement
    )


@pytest.mark.parametrize(
    ("experiment_columns", "sentence", "reason"),
    [
        ({}, "as many parallel samples of the same models.", ""),
        ({"hits_hidden": True}, "too small to measure the true rate.", "fewer than 3 seeds or 180 answers"),
        ({"hits_hidden": True, "short": True}, "too small to measure the true rate.", "only drifts"),
        ({"hits_hidden": True, "ended": 2}, "too small to measure the true rate.", "ends early"),
    ],
)
def test_unreliable_hit_rate_is_explained(tmp_path, experiment_columns, sentence, reason):
    run = make_run_with_results(
        tmp_path, MIX_JOB, metrics=STUCK_METRICS, experiment_columns=experiment_columns
    )

    finding = find_finding(run, "attractor")

    assert finding.statement.endswith(sentence) and reason in finding.evidence


@pytest.mark.parametrize(
    ("row", "caveat"),
    [
        (make_claim("mix_coverage", 1.0, "within_noise", problems=5), "no difference can be distinguished"),
        (make_claim("mix_coverage", 0.5, "within_noise", low=-1, interim=True), "needs more problems"),
        (make_claim("mix_coverage", 0.1, "higher", least=0.05, most=0.3), "allow for the worst case"),
    ],
)
def test_evidence_includes_caveats(tmp_path, row, caveat):
    assert caveat in find_finding(make_run_with_results(tmp_path, MIX_JOB, claims=[row]), "Coverage").evidence


def test_single_model_mean_excludes_mix(tmp_path):
    job = make_job(["a", "b", "mix"], mixes=MIXES)
    rows = [
        make_metric("hit_by_4", rate, model=name) for name, rate in (("a", 0.6), ("b", 0.8), ("mix", 0.0))
    ]

    finding = find_finding(make_run_with_results(tmp_path, job, metrics=rows), "attractor")

    assert finding.statement.startswith("With a and b, 70.0%")
    assert "Lowest: Self-refine with a, 60.0%" in finding.evidence


def test_large_summary_table_is_truncated(tmp_path):
    job = make_job(
        ["a", "b", "c", "mix"],
        ["self_refine", "rsa", "parallel"],
        benchmarks="xy",
        mixes=MIXES,
    )
    rows = [make_metric("accuracy", 0.2, n=30), make_metric("accuracy", 0.6, n=10, benchmark="y")]

    summary = summarize_run(make_run_with_results(tmp_path, job, metrics=rows, simulated=True))

    assert summary.table[:3] == [
        ["method", "model", "accuracy"],
        ["Self-refine", "a", "30%"],
        ["Self-refine", "mix", "-"],
    ]
    assert (len(summary.table), summary.notes[-1]) == (7, "The report has 6 more rows.")
    assert summary.sentences[0].startswith("Simulated")


def test_summary_defines_used_terms(tmp_path):
    summary = summarize_run(
        make_run_with_results(tmp_path, MIX_JOB, claims=[make_claim("mix_memory", -0.5, "lower")])
    )

    assert [note.partition(":")[0] for note in summary.notes] == ["memory"]


def test_summary_escapes_control_characters(tmp_path):
    run = make_run_with_results(tmp_path, make_job(["a\x1b[2J\nb"]), metrics=STUCK_METRICS)

    assert summarize_run(run).table[1][1] == r"a\x1b[2J\nb"


def test_summary_does_not_import_matplotlib():
    code = "import sys, tts_async.pipeline.report.summary; sys.exit('matplotlib' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_builtin_method_has_a_display_name():
    assert [name for name in BUILTIN_METHODS if format_method({"method": name, "variant": ""}) == name] == []
