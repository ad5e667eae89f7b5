"""Claims about the effect of a model switch, in experiments whose models were drawn at random."""

from tts_async.pipeline.analysis.claims.claim import Evidence, Pool, claim
from tts_async.pipeline.analysis.claims.stuck import keep_stationary
from tts_async.pipeline.analysis.inference.switches import KIND
from tts_async.pipeline.analysis.metrics import switches


@claim("Repeating the parent's final answer, model switch minus none")
def switch_repeat(evidence: Evidence) -> Pool:
    return keep_stationary(evidence, evidence.select_pool(KIND, switches.switch_repeat))


@claim("Repeating the parent's score, model switch minus none")
def switch_score_repeat(evidence: Evidence) -> Pool:
    return keep_stationary(evidence, evidence.select_pool(KIND, switches.switch_score_repeat))


@claim("Improving on the parent's score, model switch minus none")
def switch_improvement(evidence: Evidence) -> Pool:
    return keep_stationary(evidence, evidence.select_pool(KIND, switches.switch_improvement))
