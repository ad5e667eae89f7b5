"""Claims about getting stuck: how often it happens, and whether it is due to memory."""

from tts_async.pipeline.analysis.claims.claim import Evidence, Pool, claim
from tts_async.pipeline.analysis.metrics import attractors, lineage, repetition, stuck
from tts_async.pipeline.analysis.metrics.metric import Metric


def keep_stationary(evidence: Evidence, pool: Pool) -> Pool:
    """Drop mixes whose weights change by state: that alone makes their later answers more alike."""
    return [item for item in pool if not evidence.job.depends_on_length(item.this["model"])]


def keep_randomized(evidence: Evidence, pool: Pool) -> Pool:
    """Drop mixes with a policy, whose choice of model can itself depend on the earlier answers."""
    mixes_with_policy = {name for name, mix in evidence.job.mixes.items() if mix.policy}
    return [item for item in pool if item.this["model"] not in mixes_with_policy]


def keep_reliable_hits(evidence: Evidence, pool: Pool) -> Pool:
    """Apply `keep_stationary`, and drop the comparisons in which a side may have missed attractors."""
    return [
        item
        for item in keep_stationary(evidence, pool)
        if not any(side["hits_hidden"] or side["not_embedded"] for side in (item.this, item.other))
    ]


def _prefer_single_models(evidence: Evidence, pool: Pool) -> Pool:
    """Drop the mixes from `pool`, unless it has nothing else."""
    return [item for item in pool if not evidence.is_mix(item)] or pool


def _select_repeat(evidence: Evidence, metric: Metric) -> Pool:
    """Return each experiment's estimate of `metric`, which is `repeat` or a part of it."""
    return _prefer_single_models(evidence, keep_stationary(evidence, evidence.select_pool("single", metric)))


def _select_memory(evidence: Evidence, metric: Metric) -> Pool:
    """Return each experiment's estimate of `metric`, which is a kind of memory."""
    return _prefer_single_models(evidence, keep_randomized(evidence, evidence.select_pool("single", metric)))


@claim("Ended stuck on an incorrect answer", role="proportion")
def stuck_rate(evidence: Evidence) -> Pool:
    return _prefer_single_models(evidence, evidence.select_pool("single", stuck.stuck_rate))


@claim("… the same for independent samples", role="description")
def stuck_rate_independent(evidence: Evidence) -> Pool:
    """Select the control of each experiment in `stuck_rate`, or nothing if any of them has none.

    Trajectories that ended early have none, because a rule that ends them on agreement makes them look stuck.
    """
    controls = {
        item.this["experiment_index"]: item
        for item in evidence.select_pool("single", stuck.stuck_rate_independent)
        if not item.this["ended"]
    }
    indices = [item.this["experiment_index"] for item in stuck_rate.select_pool(evidence)]
    return [controls[index] for index in indices] if controls.keys() >= set(indices) else []


@claim("Memory", priority=10)
def memory(evidence: Evidence) -> Pool:
    return _select_memory(evidence, stuck.memory)


@claim("Text memory")
def text_memory(evidence: Evidence) -> Pool:
    return _select_memory(evidence, lineage.text_memory)


@claim("Repeat")
def repeat(evidence: Evidence) -> Pool:
    return _select_repeat(evidence, repetition.repeat)


@claim("… from incorrect answers", role="description")
def repeat_wrong(evidence: Evidence) -> Pool:
    return _select_repeat(evidence, repetition.repeat_wrong)


@claim("… from the correct answer", role="description")
def repeat_right(evidence: Evidence) -> Pool:
    return _select_repeat(evidence, repetition.repeat_right)


@claim("… specific to one seed", role="description")
def repeat_one_seed(evidence: Evidence) -> Pool:
    return _select_repeat(evidence, repetition.repeat_one_seed)


@claim("Hit by state 4, minus chance", requires=memory)
def hits(evidence: Evidence) -> Pool:
    """Select each experiment's hit rate minus its chance level.

    A verdict requires `memory`, because wording that all later states share is enough to form an attractor.
    """
    pool = evidence.select_pool("single", attractors.hit_by_4_excess)
    return _prefer_single_models(evidence, keep_reliable_hits(evidence, pool))
