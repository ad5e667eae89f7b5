"""The order in which the scheduler sends requests."""

import asyncio

import polars as pl

from tests.harness import get_prompt


def delay_requests(harness, should_delay, should_release):
    """Delay the requests that match `should_delay` until `should_release()` is true, for up to 5 seconds.

    Returns a list that gains an item for each request that is released before the timeout.
    """
    released = []

    async def script(body):
        if should_delay(body):
            for _ in range(1000):
                if should_release():
                    released.append(True)
                    return
                await asyncio.sleep(0.005)

    harness.server.script = script
    return released


async def test_slow_call_blocks_only_its_descendants(harness):
    harness.write_job(experiment='method = "rsa"\nstates = 3\npopulation = 8\nparents = 1')
    server = harness.server
    released = delay_requests(
        harness, lambda body: body is server.requests[0], lambda: len(server.requests) > 16
    )
    await harness.run_job()
    assert released


async def test_slow_model_does_not_block_other_models(harness):
    harness.write_problems(30)
    harness.write_job(models='["a", "b"]', concurrency=2)
    harness.edit_job(
        "[models]", f'[endpoints.slow]\nurls = ["{harness.server.url}"]\nmax_concurrency = 1\n[models]'
    )
    harness.edit_job('b = { endpoint = "e"', 'b = { endpoint = "slow"')

    def is_fast_model_done():
        return sum(body["model"] == "model-a" for body in harness.server.requests) == 150

    released = delay_requests(harness, lambda body: body["model"] == "model-b", is_fast_model_done)
    await harness.run_job()
    assert len(released) == 150


async def test_problems_finish_in_order(harness):
    harness.write_problems(40)
    harness.write_job(models='["a", "b"]', concurrency=4)
    calls = (await harness.run_job()).run.calls().collect().sort("time")
    first_half = calls.head(200).group_by("problem").len()
    assert first_half.filter(pl.col("len") == 10).height >= 17


async def test_longest_chain_has_priority_in_tail(harness):
    harness.write_job(concurrency=1, experiment='method = "parallel"\npopulation = 2')
    harness.edit_job(
        "[analysis]",
        '[[experiments]]\nbenchmarks = "p"\nmodels = "a"\nmethod = "self_refine"\nstates = 4\n[analysis]',
    )
    await harness.run_job()
    answer_indices = [
        index for index, body in enumerate(harness.server.requests) if "Attempt" not in get_prompt(body)
    ]
    assert answer_indices[-1] >= 7
