import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("in_features", [960, 96])
def test_int8_layer_is_accurate_with_outliers(torch, in_features):
    from tts_async.models.local.quantization import ForwardState, Int8Linear

    linear, inputs = torch.nn.Linear(in_features, 200), torch.randn(1, 8, in_features)
    # As in a trained model: a large channel with small weights, and a very large first token.
    inputs[..., 5] = 30
    linear.weight.data[:, 5] /= 30
    inputs[:, 0] *= 1000
    inputs[:, 1] = 0

    with torch.no_grad():
        expected, actual = linear(inputs), Int8Linear(linear, ForwardState())(inputs)

    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.05


def create_tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=2, initializer_range=0.5, **sizes)
    return LlamaForCausalLM(config).eval()


def test_first_prompt_positions_are_not_quantized(torch):
    from tts_async.models.local.quantization import quantize_model

    model, positions = create_tiny_model().requires_grad_(False), torch.arange(30)[None]
    options = {"input_ids": positions + 3, "position_ids": positions, "logits_to_keep": 1}
    expected = model(**options, output_hidden_states=True).hidden_states[-1]

    quantize_model(model)

    errors = (model(**options, output_hidden_states=True).hidden_states[-1] - expected)[0].norm(dim=-1)
    assert errors[:24].max() < 1e-3 < errors[24:].min()
