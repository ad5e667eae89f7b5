"""The paper's values, and the conditions under which the report shows them."""

from statistics import mean

import pytest

from tests.pipeline.report.sample_runs import make_comparison, make_metric, make_run_with_results
from tts_async.config.job import Job
from tts_async.pipeline.report.paper import PaperValue, PaperValues
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.tables.attractors import build_attractors_table

BENCHMARKS = {"IMO": "imo_answerbench", "AMO": "amo_bench", "RGG": "reasoning_gym_games", "ARC": "arc_agi_1"}
METHODS = {
    "reasoning_cache": {"states": 60},
    "self_refine": {"states": 60},
    "rsa": {"states": 5, "population": 12, "parents": 3},
}
MODELS = {
    "oss": {"name": "openai/gpt-oss-120b", "reasoning_effort": "medium"},
    "gemma": {"name": "google/gemma-3-12b-it"},
    "granite": {"name": "ibm-granite/granite-4.1-8b", "temperature": 0.2},
}
ANALYSIS_MODELS = {
    "summarizer": {"name": "openai/gpt-oss-20b", "reasoning_effort": "low"},
    "embed": {"name": "google/gemini-embedding-2-preview", "dimensions": 256},
}
VECTOR_SETTINGS = {
    "summarizer": "summarizer",
    "embedder": "embed",
    "embedding_prefix": "task: theorem similarity | query: ",
}
BASE_EXPERIMENT = {"benchmark": "IMO", "method": "self_refine", "model": "oss", "seeds": 3, "states": 60}


def make_paper_job(experiments, oss=None, mix=None, imo=None, analysis=None):
    models = MODELS | ANALYSIS_MODELS | {"oss": MODELS["oss"] | (oss or {})}
    benchmarks = {name: {"builtin": builtin, "judge": "oss"} for name, builtin in BENCHMARKS.items()}
    return Job.model_validate(
        {
            "name": "paper",
            "models": {name: model | {"endpoint": "server"} for name, model in models.items()},
            "mixes": {"mix": {"models": list(MODELS)} | (mix or {})},
            "benchmarks": benchmarks | ({"IMO": imo} if imo else {}),
            "experiments": experiments,
            "analysis": VECTOR_SETTINGS | (analysis or {}),
        }
    )


def get_paper_hit_rate(directory, experiment=None, run=None, **changes):
    job = make_paper_job([BASE_EXPERIMENT | (experiment or {})], **changes)
    results = Results(
        make_run_with_results(directory, job, metrics=[make_metric("hit_by_4", 0.5)], **(run or {}))
    )
    return build_attractors_table(results, PaperValues(results)).rows[0]["hit_by_4"].paper_text


def make_grid_results(directory, benchmarks, **tables):
    experiments = [
        BASE_EXPERIMENT | {"benchmark": benchmark, "method": method, "model": model} | sizes
        for benchmark in benchmarks
        for method, sizes in METHODS.items()
        for model in (*MODELS, "mix")
    ]
    results = Results(make_run_with_results(directory, make_paper_job(experiments), **tables))
    return results, PaperValues(results)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "57.1"),
        ({"oss": {"name": "OpenAI/GPT-OSS-120B:nitro"}}, "57.1"),
        ({"experiment": {"model": "mix"}}, "33.4"),
        ({"run": {"group_count": 20}}, "57.1*"),
        ({"run": {"experiment_columns": {"searched": 399}}}, "57.1*"),
        (
            {
                "experiment": {"method": "rsa"} | METHODS["rsa"] | {"states": 10},
                "run": {"experiment_columns": {"cut_to_five": 400}},
            },
            "88.7",
        ),
    ],
)
def test_matching_experiment_shows_paper_value(tmp_path, changes, expected):
    assert get_paper_hit_rate(tmp_path, **changes) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"run": {"simulated": True}},
        {"experiment": {"states": 30}},
        {"experiment": {"seeds": 2}},
        {"experiment": {"method": "/custom.py:self_refine"}},
        {"experiment": {"method": "rsa"} | METHODS["rsa"] | {"parents": 4}},
        {"experiment": {"model": "mix"}, "mix": {"concentration": 0.75}},
        {"experiment": {"model": "mix"}, "mix": {"models": ["oss", "gemma"]}},
        {"oss": {"name": "openai/gpt-oss-20b"}},
        {"oss": {"temperature": 0.5}},
        {"oss": {"reasoning_effort": "high"}},
        {"imo": {"path": "/imo_answerbench.csv"}},
        {"analysis": {"eps0": 0.2}},
        {"analysis": {"embedder": None}},
        {"analysis": {"summarizer": None}},
        {"analysis": {"summarizer": "gemma"}},
        {"analysis": {"group_by": "final_answer"}},
    ],
    ids=str,
)
def test_different_experiment_omits_paper_value(tmp_path, changes):
    assert get_paper_hit_rate(tmp_path, **changes) == ""


def test_table_values_reproduce_paper_means(tmp_path):
    results, paper = make_grid_results(tmp_path, ["IMO", "AMO", "RGG"])

    def compute_mean(name, models):
        rows = [row | {"metric": name} for row in results.sequential_experiments if row["model"] in models]
        return mean(paper.find_metric(row).percent for row in rows)

    assert round(compute_mean("hit_by_4", MODELS), 1) == 53.8
    assert round(compute_mean("hit_by_4", ["oss"]) - compute_mean("hit_by_4", ["mix"]), 1) == 21.2
    assert round(compute_mean("different_correctness", MODELS), 1) == 15.4


def test_paper_means_require_complete_grid(tmp_path):
    average = {"average": "hit_by_4", "experiments": 27}

    assert make_grid_results(tmp_path / "same", ["IMO", "AMO", "RGG"])[1].find_average(average) == PaperValue(
        53.8, is_subset=False
    )
    assert make_grid_results(tmp_path / "other", ["IMO", "AMO", "ARC"])[1].find_average(average) is None


def test_annealing_gain_requires_paper_schedule(tmp_path):
    annealed = BASE_EXPERIMENT | {"method": "rsa", "model": "mix"} | METHODS["rsa"] | {"states": 10}
    row = make_comparison("mix_vs_primary", "accuracy", 0.6, 0.5, "higher", at=120)
    paper_values = []
    for start in (0.75, 0.5):
        job = make_paper_job([annealed], mix={"anneal": [start, 1.0]})
        results = Results(make_run_with_results(tmp_path / str(start), job, comparisons=[row]))
        paper_values.append(PaperValues(results).find_comparison(results.get_rows("comparisons")[0]))
        paper_values.append(
            PaperValues(results).find_comparison(
                results.get_rows("comparisons")[0] | {"metric": "relative_cost"}
            )
        )

    assert paper_values == [PaperValue(2.2, is_subset=True), PaperValue(-3.6, is_subset=True), None, None]


def test_values_match_paper_text(tmp_path, shared):
    text = (shared / "paper.txt").read_text()
    results, paper = make_grid_results(tmp_path, BENCHMARKS)
    titles = {"oss": "GPT OSS 120B", "gemma": "Gemma 3 12B IT", "granite": "Granite 4.1 8B", "mix": "(ours)"}
    main_benchmarks = ["IMO", "AMO", "RGG"]
    layouts = [
        (main_benchmarks, ["hit_by_4", "different_correctness"]),
        (main_benchmarks, ["different_attractors"]),
        (["ARC"], ["hit_by_4", "different_attractors"]),
    ]
    for row in results.sequential_experiments[:12]:
        for benchmarks, names in layouts:
            cells = [
                paper.find_metric(row | {"benchmark": benchmark, "metric": name}).percent
                for name in names
                for benchmark in benchmarks
            ]
            assert "\t".join([titles[row["model"]], *map(str, cells)]) + "\n" in text
        if stability := paper.find_stability(row | {"problems": 100}):
            assert f"{titles[row['model']]}\t${stability.percent:.2f}\\pm {stability.spread:.2f}$" in text
