"""Claims about how to spend compute: sequential against parallel sampling, and the best value."""

from tts_async import plugins
from tts_async.pipeline.analysis.claims.claim import Evidence, Pool, claim
from tts_async.pipeline.analysis.inference.comparisons import Comparison
from tts_async.pipeline.analysis.inference.estimates import get_label_tuple
from tts_async.pipeline.analysis.metrics import outcomes


def keep_closest_baselines(evidence: Evidence, pool: Pool) -> Pool:
    """Keep each experiment's comparisons in `pool` with its most similar baseline.

    That baseline has the same model setting, then the same prompts, then the same use of grader feedback,
    then a built-in method.
    """
    experiments = {tuple(experiment.label): experiment for experiment in evidence.job.experiments}

    def list_mismatches(comparison: Comparison) -> list[bool]:
        """Return a sort key: whether the baseline fails each preference, from the most important on."""
        mismatches = [comparison.this["model"] != comparison.other["model"]]
        this = experiments.get(get_label_tuple(comparison.this))
        other = experiments.get(get_label_tuple(comparison.other))
        if this and other:
            mismatches.append(this.prompts != other.prompts)
            mismatches.append(this.uses_feedback != other.uses_feedback)
            mismatches.append(plugins.is_custom(other.method))
        return mismatches

    fewest_mismatches: dict[int, list[bool]] = {}  # By experiment.
    for item in sorted(pool, key=list_mismatches):
        fewest_mismatches.setdefault(item.this["experiment_index"], list_mismatches(item))
    return [
        item for item in pool if list_mismatches(item) == fewest_mismatches[item.this["experiment_index"]]
    ]


def select_at_equal_attempts(evidence: Evidence, metric: str = outcomes.coverage.name) -> Pool:
    """Return the comparisons of sequential with parallel experiments on `metric`, at equal attempts."""
    # A method that ends early has not made the attempts at which it is evaluated, so it is compared by cost.
    pool = evidence.select_pool("sequential_vs_parallel", metric)
    return keep_closest_baselines(evidence, [item for item in pool if not item.this["ended"]])


@claim("Coverage, sequential minus parallel, single model", priority=30)
def single_vs_parallel(evidence: Evidence) -> Pool:
    return [item for item in select_at_equal_attempts(evidence) if not evidence.is_mix(item)]


@claim("Coverage, sequential minus parallel, mix", priority=25)
def mix_vs_parallel(evidence: Evidence) -> Pool:
    return [item for item in select_at_equal_attempts(evidence) if evidence.is_mix(item)]


@claim("Coverage, sequential minus parallel, equal cost")
def vs_parallel_by_cost(evidence: Evidence) -> Pool:
    return select_at_equal_cost(evidence, outcomes.coverage.name)


def select_at_equal_cost(evidence: Evidence, metric: str) -> Pool:
    """Return the comparisons of sequential with parallel experiments on `metric`, at equal cost.

    The cost is in USD if it is known, and otherwise in tokens. Samples that also pay for a verifier would be
    too weak a baseline, so they are excluded.
    """
    with_verifier = {experiment.label for experiment in evidence.job.experiments if experiment.uses}
    for unit in ("usd", "tokens"):
        pool = evidence.select_pool("sequential_vs_parallel", metric, unit)
        if pool := [item for item in pool if get_label_tuple(item.other) not in with_verifier]:
            return keep_closest_baselines(evidence, pool)
    return []


@claim("Accuracy at equal budget, leader minus closest rival", is_one_sided=True, priority=20)
def best_value(evidence: Evidence) -> Pool:
    """Select the comparison from `find_best_value`.

    The claim is one-sided, because the leader may be behind on the problems that it shares with a rival.
    """
    return evidence.select_pool("best_value", outcomes.accuracy, matched=None)
