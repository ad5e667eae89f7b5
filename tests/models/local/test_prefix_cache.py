from random import Random

import pytest

from tts_async.models.local.prefix_cache import PrefixCache


def count_new_tokens(batch):
    return sum(len(segment.new_tokens) for segment in batch.segments)


def test_shared_prefix_is_computed_once():
    batch = PrefixCache(100).plan_batch([[1, 2, 3], [1, 2, 3], [1, 2, 4, 5]], 50)

    assert [segment.new_tokens for segment in batch.segments] == [[1, 2, 3], [4, 5]]
    assert batch.final_slots[0] == batch.final_slots[1] != batch.final_slots[2]


def test_full_cache_keeps_recent_prefixes():
    cache = PrefixCache(40)
    prompts = [[index % 2] * 10 + [50 + index] * 10 for index in range(20)]

    counts = [count_new_tokens(cache.plan_batch([prompt], 50)) for prompt in prompts]

    assert counts == [20, 20] + [10] * 18


@pytest.mark.parametrize("seed", range(20))
def test_slots_hold_their_prefixes_under_eviction(seed):
    random, cache, stored_prefixes = Random(seed), PrefixCache(24), {}
    sequences = [random.choices(range(3), k=random.randint(1, 15)) for _ in range(30)]

    for _ in range(2000):
        running = sequences[:8]
        batch = cache.plan_batch(running, 7)
        assert 0 < count_new_tokens(batch) <= 7
        for segment in batch.segments:
            start = len(segment.slots) - len(segment.new_tokens)
            prefix = stored_prefixes[segment.slots[start - 1]] if start else []
            for slot, token in zip(segment.slots[start:], segment.new_tokens, strict=True):
                stored_prefixes[slot] = prefix = [*prefix, token]
        for segment in batch.segments:
            expected = stored_prefixes[segment.slots[-1]]
            assert [stored_prefixes[slot] for slot in segment.slots] == [
                expected[: length + 1] for length in range(len(expected))
            ]
        for index, slot in batch.final_slots.items():
            assert stored_prefixes[slot] == running[index]
            running[index].append(random.randrange(3))
        if not (sequences := [sequence for sequence in sequences if len(sequence) <= 24]):
            break

    assert sequences == []
