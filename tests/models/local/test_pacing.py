from concurrent.futures import ThreadPoolExecutor, wait

from tts_async.models.local import pacing
from tts_async.models.local.pacing import BatchPacer


def test_only_a_much_smaller_batch_waits():
    pacer = BatchPacer()

    def run_batch(request_count):
        with pacer.pace_batch(request_count):
            return request_count

    with ThreadPoolExecutor() as executor:
        with pacer.pace_batch(10):
            assert executor.submit(run_batch, 6).result(timeout=30) == 6
            small_batch = executor.submit(run_batch, 5)
            assert wait([small_batch], timeout=0.1).not_done
        assert small_batch.result(timeout=30) == 5


def test_a_batch_that_never_ends_delays_only_one_other_batch(monkeypatch):
    pacer = BatchPacer()

    def run_small_batch():
        with pacer.pace_batch(1):
            return True

    # The large batch stays open, as it does when its process is killed.
    with ThreadPoolExecutor() as executor, pacer.pace_batch(10):
        for timeout_seconds in (0.01, 600):
            monkeypatch.setattr(pacing, "_TIMEOUT_SECONDS", timeout_seconds)
            assert executor.submit(run_small_batch).result(timeout=30)
