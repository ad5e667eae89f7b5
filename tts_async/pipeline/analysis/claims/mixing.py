"""Claims that compare a mix with its primary model alone."""

from tts_async.pipeline.analysis.claims.claim import Evidence, Pool, claim
from tts_async.pipeline.analysis.claims.scaling import keep_closest_baselines
from tts_async.pipeline.analysis.claims.stuck import keep_randomized, keep_reliable_hits, keep_stationary
from tts_async.pipeline.analysis.inference.comparisons import COVERAGE_BEYOND_CHANCE, pool_differences
from tts_async.pipeline.analysis.inference.intervals import Effect
from tts_async.pipeline.analysis.metrics import attractors, outcomes, repetition, stuck


def _prefer_sequential(pool: Pool) -> Pool:
    """Keep the sequential experiments of `pool`, which are those with an attractor `rule`, if it has any."""
    return [item for item in pool if item.this["rule"]] or pool


@claim("Accuracy, mix minus primary model", priority=40)
def mix_accuracy(evidence: Evidence) -> Pool:
    return _prefer_sequential(evidence.select_pool("mix_vs_primary", outcomes.accuracy))


@claim("Coverage, mix minus primary model")
def mix_coverage(evidence: Evidence) -> Pool:
    return _prefer_sequential(evidence.select_pool("mix_vs_primary", outcomes.coverage))


@claim("Coverage, mix minus restarting and guessing", requires=mix_coverage, is_one_sided=True)
def mix_coverage_beyond_chance(evidence: Evidence) -> Pool:
    """Select, for each mix in `mix_coverage`, its coverage minus that of restarting and guessing.

    A model that only guesses, or only makes the primary model start again, also raises `mix_coverage`.
    """
    indices = {item.this["experiment_index"] for item in mix_coverage.select_pool(evidence)}
    pool = evidence.select_pool("mix_vs_chance", COVERAGE_BEYOND_CHANCE)
    return keep_closest_baselines(
        evidence, [item for item in pool if item.this["experiment_index"] in indices]
    )


@claim("Memory, mix minus primary model", priority=15)
def mix_memory(evidence: Evidence) -> Pool:
    """Select the less certain of the differences in `primary_memory` and `memory`, so that both must hold.

    Neither suffices alone. Random answers from the other models lower `memory`, but not `primary_memory`. A
    copy of the primary model lowers `primary_memory`, whose answers are then further apart, but not `memory`.
    If the two differences have opposite signs, this is the increase: the mix did not lower memory.
    """
    pools = [
        pool
        for metric in (stuck.primary_memory, stuck.memory)
        if (pool := keep_randomized(evidence, evidence.select_pool("mix_vs_primary", metric)))
    ]

    def compute_effect(pool: Pool) -> Effect:
        return pool_differences([item.difference for item in pool]).effect

    increases = [pool for pool in pools if compute_effect(pool).value > 0]
    return max(increases or pools, key=lambda pool: compute_effect(pool).p_value, default=[])


@claim("Repeat, mix minus primary model", requires=mix_memory)
def mix_repeat(evidence: Evidence) -> Pool:
    """Select each mix's change in `repeat`.

    A verdict requires `mix_memory`, because even random answers from the other models lower `repeat`.
    """
    return keep_stationary(evidence, evidence.select_pool("mix_vs_primary", repetition.repeat))


@claim("Excess hit rate, mix minus primary model", requires=mix_repeat)
def mix_hits(evidence: Evidence) -> Pool:
    return keep_reliable_hits(evidence, evidence.select_pool("mix_vs_primary", attractors.hit_by_4_excess))
