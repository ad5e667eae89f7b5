import numpy as np
import polars as pl
import pytest

from tts_async.pipeline.analysis.forks.rates import estimate_differences


@pytest.mark.parametrize("recoverable_share", [0.1, 0.2, 0.3])
def test_interval_covers_a_recovery_that_few_problems_have(recoverable_share):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(100):
        recoveries = np.repeat(rng.random(12) < recoverable_share, 2).astype(float)
        points = pl.DataFrame({"cluster": np.arange(24) // 2, "recovery_rate": recoveries})
        points = points.with_columns(control_recovery_rate=0.0, can_recover=True)
        (difference,) = estimate_differences(points, "control")
        low, high = difference.effect.compute_interval()
        covered_count += low <= recoverable_share <= high
    assert covered_count >= 95
