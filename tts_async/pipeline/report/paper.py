"""The values published by Rance et al. (arXiv:2609.39632), and the conditions under which they apply."""

from dataclasses import dataclass
from typing import NamedTuple

from tts_async.config.analysis import AnalysisSettings
from tts_async.config.endpoint import Model
from tts_async.config.job import Job
from tts_async.pipeline.analysis.inference.comparisons import RELATIVE_COST
from tts_async.pipeline.report.results import Results, Row, get_label

_IMO = "imo_answerbench"
_AMO = "amo_bench"
_GAMES = "reasoning_gym_games"
_ARC = "arc_agi_1"
_PROBLEM_COUNTS = {_IMO: 400, _AMO: 39, _GAMES: 100, _ARC: 400}
# The paper's models, by name and temperature.
_MODELS = {
    ("openai/gpt-oss-120b", 1.0): "oss",
    ("google/gemma-3-12b-it", 1.0): "gemma",
    ("ibm-granite/granite-4.1-8b", 0.2): "granite",
}
# Each method's variant, and the number of states and answers in a trajectory.
_METHOD_SIZES = {
    "reasoning_cache": ("", 60, 60),
    "self_refine": ("", 60, 60),
    "rsa": ("N=12 K=3", 5, 60),
    "parallel": ("N=60", 1, 60),
    "tree_of_thoughts": ("N=15", 4, 60),
}

# Tables 2, 3, 5 and 7: for each of these metrics, the percentages on IMO, AMO, games and, if given, ARC.
_ATTRACTOR_METRICS = ("hit_by_4", "different_correctness", "different_attractors")
_ATTRACTOR_VALUES = {
    ("reasoning_cache", "oss"): ((50.1, 39.3, 23.3, 20.6), (15.1, 21.0, 9.5), (33.7, 22.2, 31.0, 23.6)),
    ("reasoning_cache", "gemma"): ((48.0, 37.6, 23.7, 13.3), (17.1, 19.4, 20.4), (34.3, 18.9, 32.2, 16.4)),
    ("reasoning_cache", "granite"): ((73.2, 62.4, 35.3, 25.9), (22.2, 20.1, 27.4), (68.0, 65.3, 63.7, 53.4)),
    ("reasoning_cache", "mix"): ((30.3, 11.1, 12.7, 16.4), (15.1, 14.3, 10.5), (20.5, 20.0, 8.2, 34.8)),
    ("self_refine", "oss"): ((57.1, 37.6, 27.0, 8.0), (15.5, 14.3, 10.5), (47.3, 47.6, 23.7, 25.0)),
    ("self_refine", "gemma"): ((48.0, 33.3, 33.3, 7.7), (16.7, 17.4, 10.3), (43.8, 43.6, 20.2, 30.0)),
    ("self_refine", "granite"): ((71.4, 60.7, 37.7, 15.0), (28.1, 27.9, 15.5), (74.5, 79.3, 40.6, 30.0)),
    ("self_refine", "mix"): ((33.4, 11.1, 18.7, 12.7), (8.8, 20.4, 6.7), (25.0, 33.3, 20.0, 26.7)),
    ("rsa", "oss"): ((88.7, 72.6, 81.0, 26.3), (12.7, 9.8, 12.7), (12.4, 10.8, 12.0, 5.3)),
    ("rsa", "gemma"): ((60.7, 61.5, 77.3, 22.6), (5.1, 7.3, 7.3), (4.9, 8.7, 7.7, 3.0)),
    ("rsa", "granite"): ((69.3, 60.7, 81.3, 22.4), (10.9, 10.5, 11.3), (8.8, 9.3, 11.3, 5.9)),
    ("rsa", "mix"): ((67.7, 51.3, 49.7, 24.3), (4.7, 6.3, 3.3), (5.9, 4.3, 1.9, 4.1)),
}
# Table 4: the mean hit rate on IMO over two analysis seeds, and its spread.
_STABILITY_PROBLEM_COUNT = 100
_STABILITY = {
    "reasoning_cache": {"oss": (47.67, 2.33), "gemma": (46.67, 1.33), "granite": (73.50, 0.50)},
    "self_refine": {"oss": (57.31, 0.33), "gemma": (44.33, 3.67), "granite": (69.17, 2.17)},
    "rsa": {"oss": (87.17, 2.83), "gemma": (59.83, 3.83), "granite": (69.50, 2.17)},
}
# Table 6 and Appendix G.
_COVERAGE = {
    ("parallel", "oss"): {_IMO: 82.8, _AMO: 64.5, _GAMES: 79.0},
    ("parallel", "mix"): {_IMO: 82.0, _AMO: 62.8, _GAMES: 77.3},
    ("tree_of_thoughts", "oss"): {_GAMES: 78.0},
}
# The abstract and introduction: each mean, and the number of experiments that it covers.
_AVERAGES = {
    "hit_by_4": (53.8, 27),
    "different_correctness": (15.4, 27),  # Finding 2.
    "hit_by_4_mix_vs_primary": (-21.2, 9),
    "coverage_mix_vs_parallel": (3.3, 9),
}
# Finding 7 and Appendix J.
_ANNEALING_GAINS = {"accuracy": {_IMO: 2.2, _GAMES: 2.3}, RELATIVE_COST: {_IMO: -3.6, _GAMES: -3.4}}
# Appendix B.4.1.
_SUMMARIZER = ("openai/gpt-oss-20b", "low", 1.0)  # Name, reasoning effort and temperature.
_EMBEDDER = ("google/gemini-embedding-2-preview", 256)  # Name and dimensions.
_EMBEDDING_PREFIX = "task: theorem similarity | query: "
# Appendix B.3.
_JUDGES = ["openai/gpt-oss-20b", "google/gemini-2.5-pro"]
_JUDGE_AGREEMENT = 99.25
_JUDGE_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class PaperValue:
    percent: float
    is_subset: bool  # Whether the run's value comes from fewer problems than the paper's.
    spread: float | None = None


class _PaperExperiment(NamedTuple):
    """An experiment of the paper, in the names that this module's tables use."""

    benchmark: str
    method: str
    model: str


class PaperValues:
    """The paper's values for a run. Each lookup returns None unless the experiment matches the paper's."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._job = results.job
        is_comparable = not results.simulated and not results.run.manifest.imported_from
        # The built-in name of each of the job's benchmarks that the paper used.
        self._paper_benchmarks = {
            name: benchmark.builtin
            for name, benchmark in self._job.benchmarks.items()
            if is_comparable and benchmark.builtin in _PROBLEM_COUNTS
        }
        # The name of a custom method contains ":".
        self._builtin_method_labels = {
            experiment.label for experiment in self._job.experiments if ":" not in experiment.method
        }
        # The settings of the attractor search. Their defaults are the paper's.
        search_fields = {"group_by", "eps0", "eps1", "answers_per_cluster"}
        settings = results.settings
        has_default_search = settings.model_dump(include=search_fields) == AnalysisSettings().model_dump(
            include=search_fields
        )
        self._matches_paper_search = has_default_search and _matches_paper_vectors(self._job, settings)

    def find_metric(self, row: Row) -> PaperValue | None:
        """Return the paper's value for a row of the `metrics` table."""
        metric = row["metric"]
        if not (match := self._match_experiment(row, uses_search=metric in _ATTRACTOR_METRICS)):
            return None
        benchmark, method, model = match
        values: dict[str, float] = {}
        if metric == "coverage":
            values = _COVERAGE.get((method, model), {})
        elif metric in _ATTRACTOR_METRICS and (method, model) in _ATTRACTOR_VALUES:
            percentages = _ATTRACTOR_VALUES[method, model][_ATTRACTOR_METRICS.index(metric)]
            values = dict(zip(_PROBLEM_COUNTS, percentages, strict=False))
        return PaperValue(values[benchmark], self._is_subset(row)) if benchmark in values else None

    def find_stability(self, row: Row) -> PaperValue | None:
        """Return the paper's value for a row of the `stability` table."""
        match = self._match_experiment(row, uses_search=True)
        if not (match and match.benchmark == _IMO and match.model in _STABILITY.get(match.method, {})):
            return None
        mean, spread = _STABILITY[match.method][match.model]
        return PaperValue(mean, is_subset=row["problems"] < _STABILITY_PROBLEM_COUNT, spread=spread)

    def find_average(self, row: Row) -> PaperValue | None:
        """Return the paper's value for a row of `averages`.

        The run must have the paper's grid of sequential experiments, and no other sequential experiment.
        """
        percent, experiment_count = _AVERAGES.get(row["average"], (0.0, 0))
        experiments = self._results.sequential_experiments
        run_grid = {self._match_experiment(experiment, uses_search=True) for experiment in experiments}
        paper_grid = {
            (benchmark, method, model)
            for benchmark in (_IMO, _AMO, _GAMES)
            for method, model in _ATTRACTOR_VALUES
        }
        has_paper_lengths = all(experiment["attempts"] == 60 for experiment in experiments)
        if row["experiments"] != experiment_count or not has_paper_lengths or not run_grid <= paper_grid:
            return None
        return PaperValue(percent, any(map(self._is_subset, experiments)))

    def find_comparison(self, row: Row) -> PaperValue | None:
        """Return the paper's value for a row of `comparisons`. It has values only for annealed RSA."""
        benchmark = self._paper_benchmarks.get(row["benchmark"], "")
        gain = _ANNEALING_GAINS.get(row["metric"], {}).get(benchmark)
        # The paper compares the mix with its primary model at 120 attempts of RSA with N=12 and K=3.
        design = (row["kind"], row["matched"], row["method"], row["variant"], row["at"])
        if not gain or design != ("mix_vs_primary", "attempts", "rsa", "N=12 K=3", 120):
            return None
        is_annealed = _match_model_setting(self._job, row["model"]) == "annealed"
        if not is_annealed or get_label(row) not in self._builtin_method_labels:
            return None
        return PaperValue(gain, row["problems"] < _PROBLEM_COUNTS[benchmark])

    def find_judge_agreement(self, row: Row) -> PaperValue | None:
        """Return the paper's value for a row of the `judges` table."""
        if self._paper_benchmarks.get(row["benchmark"]) != _IMO:
            return None
        benchmark = self._job.benchmarks[row["benchmark"]]
        judges = [self._job.models[name] for name in (benchmark.judge, benchmark.audit_judge) if name]
        if list(map(_normalize_model_name, judges)) != _JUDGES or benchmark.judge_sees != "whole_reply":
            return None
        return PaperValue(_JUDGE_AGREEMENT, row["n"] < _JUDGE_SAMPLE_SIZE)

    def _match_experiment(self, row: Row, *, uses_search: bool) -> _PaperExperiment | None:
        """Return the paper's experiment that has the same design as that of `row`, if there is one.

        If the value `uses_search` for attractors, the analysis settings must match too.
        """
        label = get_label(row)
        experiment = self._results.experiments[label]
        variant = label.variant
        state_count = experiment["states"]
        answer_count = experiment["attempts"]
        # If every group was searched in its first five states only, the value is that of a five-state run.
        if uses_search and experiment["cut_to_five"] and experiment["cut_to_five"] == experiment["searched"]:
            state_count, answer_count = 5, 5 * experiment["population"]
        if experiment["independent"]:
            variant = f"N={experiment['population']}"
        benchmark = self._paper_benchmarks.get(label.benchmark)
        model = _match_model_setting(self._job, label.model)
        if (
            benchmark
            and model
            and label in self._builtin_method_labels
            and (variant, state_count, answer_count) == _METHOD_SIZES.get(label.method)
            and experiment["seeds"] == 3
            and (self._matches_paper_search or not uses_search)
        ):
            return _PaperExperiment(benchmark, label.method, model)
        return None

    def _is_subset(self, row: Row) -> bool:
        """Return whether the value in `row` is based on fewer problems than the paper's."""
        experiment = self._results.experiments[get_label(row)]
        uses_search = experiment["rule"] and row.get("metric") != "coverage"
        problem_count: int = experiment["searched" if uses_search else "finished"]
        return problem_count < _PROBLEM_COUNTS[self._paper_benchmarks[row["benchmark"]]]


def _normalize_model_name(model: Model) -> str:
    """Return the name in lower case and without a `:variant` suffix, so OpenRouter and Hugging Face agree."""
    return model.name.lower().partition(":")[0]


def _matches_paper_vectors(job: Job, settings: AnalysisSettings) -> bool:
    """Return whether the summarizer, the embedder and the embedding prefix are the paper's."""
    summarizer, embedder = job.models.get(settings.summarizer or ""), job.models.get(settings.embedder or "")
    if not (summarizer and embedder):
        return False
    # Google's API names the model without the "google/" prefix.
    embedder_name = f"google/{_normalize_model_name(embedder).rpartition('/')[2]}"
    return (
        (_normalize_model_name(summarizer), summarizer.reasoning_effort, summarizer.temperature)
        == _SUMMARIZER
        and (embedder_name, embedder.dimensions) == _EMBEDDER
        and settings.embedding_prefix == _EMBEDDING_PREFIX
    )


def _match_model_setting(job: Job, name: str) -> str | None:
    """Return the paper's model setting that `name` equals: oss, gemma, granite, mix, annealed or None."""
    if model := job.models.get(name):
        has_paper_sampling = model.reasoning_effort in (None, "medium") and model.top_p == 1
        return _MODELS.get((_normalize_model_name(model), model.temperature)) if has_paper_sampling else None
    mix = job.mixes.get(name)
    members = [_match_model_setting(job, member) for member in mix.models] if mix else []
    if not mix or mix.policy or members not in (["oss", "gemma", "granite"], ["oss", "granite", "gemma"]):
        return None
    if mix.anneal:
        return "annealed" if mix.anneal == (0.75, 1.0) else None
    is_uniform = not mix.concentration and len(set(mix.weights or ())) <= 1
    return "mix" if is_uniform else None
