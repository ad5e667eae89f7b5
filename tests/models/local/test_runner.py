import queue
from collections import Counter
from random import Random

import pytest

from tts_async.models.local.pacing import BatchPacer

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def create_model(model_type, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        model_type, initializer_range=0.5, pad_token_id=0, **SIZES, **HEADS, **settings
    )
    return AutoModelForCausalLM.from_config(config).eval()


def generate_all(model, prompts, **settings):
    """Return the result of each of `prompts`, which are all sent to one runner."""
    from tts_async.models.local.runner import BatchingRunner

    results = queue.SimpleQueue()
    runner = BatchingRunner(
        model, None, lambda _ids, _tokens, finished: results.put(*finished), pacer=BatchPacer()
    )
    settings = {"max_new_tokens": 6, "eos_token_id": None, "temperature": 0, "top_p": 1} | settings
    for index, prompt in enumerate(prompts):
        runner.generate(index, {"input_ids": prompt}, settings, False)
    return [result for _, result in sorted(results.get(timeout=60) for _ in prompts)]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("granite", {"logits_scaling": 4, "attention_multiplier": 0.1}),
        ("mistral", {"sliding_window": 5}),
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {}),
        ("diffllama", {}),  # It computes attention twice in each layer.
    ],
)
def test_replies_match_those_of_transformers(torch, monkeypatch, model_type, settings):
    from tts_async.models.local import runner

    # Prompts are split over batches, and evicted before they finish.
    monkeypatch.setattr(runner, "CACHE_TOKENS", 60)
    monkeypatch.setattr(runner, "_BATCH_TOKENS", 16)
    model, random = create_model(model_type, **settings), Random(0)
    prompts = [[3] * 10 + random.choices(range(3, 100), k=length) for length in (0, 1, 20, 30, 7)] * 2
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=-1)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]

    assert generate_all(model, prompts) == expected


def test_reply_stops_at_its_end_token(torch):
    model, prompt = create_model("llama"), [5, 6, 7]
    first, second = model.generate(torch.tensor([prompt]), max_new_tokens=2)[0, 3:].tolist()

    assert generate_all(model, [prompt], eos_token_id=[second]) == [[first, second]]


def test_reply_longer_than_the_cache_fails_alone(torch, monkeypatch):
    from tts_async.models.local import runner

    monkeypatch.setattr(runner, "CACHE_TOKENS", 20)

    error, reply = generate_all(create_model("llama"), [[4] * 17, [5] * 3])

    assert "maximum context length of 20" in str(error)
    assert len(reply) == 6


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "position_count"),
    [
        (LONG_ROPE | {"original_max_position_embeddings": 20}, 80),
        ({"rope_type": "dynamic", "factor": 8.0}, 20),
    ],
)
def test_long_request_does_not_rescale_the_positions_of_others(torch, rope, position_count):
    model = create_model("llama", rope_parameters=rope, max_position_embeddings=position_count)
    prompt = list(range(3, 10))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=-1)[0, 7:].tolist()

    error, reply = generate_all(model, [[4] * 19, prompt], max_new_tokens=12)

    assert reply == expected
    assert "maximum context length of 20" in str(error)


def test_model_with_convolution_layers_is_refused(torch):
    with pytest.raises(ValueError, match="does not support the layers of Lfm2ForCausalLM"):
        generate_all(create_model("lfm2", layer_types=["conv", "full_attention"]), [[3]])


@pytest.mark.parametrize(("top_p", "expected"), [(1, {1: 0.6, 3: 0.1, 4: 0.3}), (0.8, {1: 2 / 3, 4: 1 / 3})])
def test_sampled_tokens_follow_softmax(torch, top_p, expected):
    from tts_async.models.local.runner import sample_token

    logits, random = torch.tensor([0, 0.6, 0, 0.1, 0.3, 0]).log() * 2 + 3, Random(0)

    counts = Counter(sample_token(logits, 2, top_p, random) for _ in range(4000))

    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx(expected, abs=0.025)


def test_nan_logits_are_rejected(torch):
    from tts_async.models.local.runner import sample_token

    with pytest.raises(ValueError, match="NaN"):
        sample_token(torch.tensor([0, float("nan")]), 1, 1, Random(0))
