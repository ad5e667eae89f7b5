"""Claims about the arms of a fork, which are paired by fork point."""

from tts_async.pipeline.analysis.claims.claim import Evidence, Pool, claim
from tts_async.pipeline.analysis.forks.ranking import GAIN


@claim("Recovery, arm minus control", is_per_configuration=True)
def fork_recovery(evidence: Evidence) -> Pool:
    return evidence.select_pool("fork_vs_control", "recovery_rate")


@claim("Recovery, arm minus guessing", requires=fork_recovery, is_one_sided=True, is_per_configuration=True)
def fork_beyond_guessing(evidence: Evidence) -> Pool:
    return _keep_tested_arms(evidence, "fork_vs_guessing")


@claim(
    "Recovery, arm minus restart", requires=fork_beyond_guessing, is_one_sided=True, is_per_configuration=True
)
def fork_beyond_restart(evidence: Evidence) -> Pool:
    return _keep_tested_arms(evidence, "fork_vs_restart")


@claim("Regression, arm minus control", is_per_configuration=True)
def fork_regression(evidence: Evidence) -> Pool:
    return evidence.select_pool("fork_vs_control", "regression_rate")


@claim(
    "Extra recoveries per cost, best arm minus closest alternative",
    is_one_sided=True,
    is_percentage=False,
    is_per_configuration=True,
    inherits_shares=True,  # The leader must beat every alternative, so this claim needs the most power.
)
def fork_best_value(evidence: Evidence) -> Pool:
    return evidence.select_pool("fork_leader", GAIN, None)


def _keep_tested_arms(evidence: Evidence, kind: str) -> Pool:
    """Return the comparisons of `kind` on recovery, for the arms of `fork_recovery`."""
    arms = [item.this for item in fork_recovery.select_pool(evidence)]
    return [item for item in evidence.select_pool(kind, "recovery_rate") if item.this in arms]
