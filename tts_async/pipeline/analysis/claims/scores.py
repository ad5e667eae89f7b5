"""Claims about scores: whether the best score still improves, and which experiment reaches higher ones."""

from collections import defaultdict

from tts_async.pipeline.analysis.claims.claim import Claim, Evidence, Pool, claim, get_configuration
from tts_async.pipeline.analysis.claims.scaling import select_at_equal_attempts, select_at_equal_cost
from tts_async.pipeline.analysis.inference.best_value import Configuration, select_leader_and_rival
from tts_async.pipeline.analysis.inference.comparisons import Comparison, classify_pair, pool_differences
from tts_async.pipeline.analysis.inference.scores import (
    BEST_SCORE_WINS,
    FINAL_SCORE_WINS,
    PAIR_KIND,
    PLATEAU_KIND,
)
from tts_async.pipeline.analysis.metrics import scores


def _describe_means(wins: Claim) -> Claim:
    """Return the description of the mean scores behind the claim `wins`, named with the suffix "_mean"."""

    def get_key(item: Comparison, metric: str) -> tuple[object, ...]:
        indices = (side.get("experiment_index") for side in (item.this, item.other))
        return item.kind, metric, item.difference.matched, *indices

    def select_means(evidence: Evidence) -> Pool:
        keys = {
            get_key(item, item.difference.metric.removesuffix("_wins")) for item in wins.select_pool(evidence)
        }
        return [item for item in evidence.comparisons if get_key(item, item.difference.metric) in keys]

    select_means.__name__ = f"{wins.name}_mean"
    return claim("… in mean score", role="description", is_percentage=False)(select_means)


@claim("Improved in the second half, minus chance", is_per_configuration=True)
def late_improvement(evidence: Evidence) -> Pool:
    return evidence.select_pool(PLATEAU_KIND, scores.late_improvement)


@claim("Best score, net win rate of the mix over its primary model", priority=45)
def mix_best_score(evidence: Evidence) -> Pool:
    pool = evidence.select_pool("mix_vs_primary", BEST_SCORE_WINS)
    return [item for item in pool if item.this["rule"]] or pool


mix_best_score_mean = _describe_means(mix_best_score)


@claim("Final score, net win rate of the mix over its primary model")
def mix_final_score(evidence: Evidence) -> Pool:
    return [item for item in evidence.select_pool("mix_vs_primary", FINAL_SCORE_WINS) if item.this["rule"]]


mix_final_score_mean = _describe_means(mix_final_score)


def _prefer_same_setting(pool: Pool) -> Pool:
    return [item for item in pool if item.this["model"] == item.other["model"]] or pool


@claim("Best score, net win rate of sequential over parallel", priority=35)
def best_score_vs_parallel(evidence: Evidence) -> Pool:
    return _prefer_same_setting(select_at_equal_attempts(evidence, BEST_SCORE_WINS))


best_score_vs_parallel_mean = _describe_means(best_score_vs_parallel)


@claim("Best score, net win rate of sequential over parallel, equal cost", priority=33)
def best_score_vs_parallel_by_cost(evidence: Evidence) -> Pool:
    return _prefer_same_setting(select_at_equal_cost(evidence, BEST_SCORE_WINS))


best_score_vs_parallel_by_cost_mean = _describe_means(best_score_vs_parallel_by_cost)


@claim("Best score, net win rate of the leader over its closest rival", is_one_sided=True, priority=22)
def best_score_leader(evidence: Evidence) -> Pool:
    """It is omitted if the other claims already compare every pair."""
    pools = [evidence.select_pool(PAIR_KIND, BEST_SCORE_WINS, unit) for unit in ("usd", "tokens", "attempts")]
    pool = max(pools, key=len)  # The first unit that is known for the most pairs.
    if all(
        classify_pair(item.this, item.other, evidence.job)
        or classify_pair(item.other, item.this, evidence.job)
        for item in pool
    ):
        return []
    by_pair: dict[Configuration, dict[Configuration, Pool]] = defaultdict(lambda: defaultdict(list))
    for item in pool:
        by_pair[get_configuration(item.this)][get_configuration(item.other)].append(item)
    leads = {
        candidate: {
            rival: pool_differences([item.difference for item in items]) for rival, items in rivals.items()
        }
        for candidate, rivals in by_pair.items()
    }
    leader, rival = select_leader_and_rival(leads)
    return by_pair[leader][rival]


best_score_leader_mean = _describe_means(best_score_leader)
