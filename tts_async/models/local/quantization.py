"""Int8 linear layers for the CPU, which need no calibration data."""

import math
import warnings
from dataclasses import dataclass, field

import scipy.linalg
import torch

_ROTATION_SIZE = 64  # The maximum number of channels in a block that is rotated together.
_CHUNK_ROWS = 256
# Prompts start with the same tokens, so rounding errors there would shift every sample in the same direction.
# These positions are not quantized. That is cheap, because a shared prefix is computed once.
_EXACT_POSITIONS = 24


@dataclass
class ForwardState:
    """The state that a model's linear layers share during one forward pass."""

    exact_rows: list[int] = field(default_factory=list)
    """The indices of the input rows that are not quantized."""
    last_inputs: torch.Tensor | None = None
    """The latest input of any layer. Query, key and value layers share one, which is normalized once."""
    last_normalized: tuple[torch.Tensor, ...] = ()


class Int8Linear(torch.nn.Module):  # type: ignore[misc]
    """A replacement for `linear` that multiplies 8-bit weights by 7-bit activations.

    A few channels and tokens have activations far larger than the others, so one scale for a whole batch
    would round most values to zero. Two steps prevent that. Inputs and weights are rotated by the same
    Hadamard matrix, which spreads a large channel over its block and leaves their product unchanged. Then
    each token is scaled separately.
    """

    def __init__(self, linear: torch.nn.Linear, state: ForwardState) -> None:
        super().__init__()
        self._state, self._exact_weight = state, linear.weight.detach()
        size = math.gcd(linear.in_features, _ROTATION_SIZE)
        self._rotation = torch.tensor(scipy.linalg.hadamard(size), dtype=torch.float32) / math.sqrt(size)
        self._bias = None if linear.bias is None else linear.bias.detach().float()
        weight = torch.empty(linear.weight.shape, dtype=torch.int8)
        scales = torch.empty(linear.out_features, 1)
        # In chunks, since float32 copies of a whole vocabulary's weights would take over a gigabyte.
        for start in range(0, linear.out_features, _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            rows, magnitudes = self._normalize_rows(self._exact_weight[chunk].float())
            weight[chunk], scales[chunk] = rows.mul_(127).round_(), magnitudes / 127
        zero_points = torch.zeros(linear.out_features, dtype=torch.int64)
        # Quantized tensors are deprecated, but torch has no other int8 kernel that is fast on small batches.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            quantized = torch._make_per_channel_quantized_tensor(
                weight, scales.flatten().double(), zero_points, 0
            )
        self._packed_weight = torch.ops.quantized.linear_prepack(quantized, None)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        state = self._state
        if inputs is not state.last_inputs:
            state.last_inputs, state.last_normalized = inputs, self._normalize_rows(inputs)
        rows, magnitudes = state.last_normalized
        # With 8-bit activations, the 16-bit intermediate sums of AVX2 would saturate.
        outputs = torch.ops.quantized.linear_dynamic(rows, self._packed_weight, reduce_range=True)
        outputs.mul_(magnitudes)
        if state.exact_rows:
            exact_inputs = inputs.flatten(0, -2)[state.exact_rows].T
            # In chunks that stay in the CPU cache between their conversion and their multiplication.
            chunks = [weight.float() @ exact_inputs for weight in self._exact_weight.split(_CHUNK_ROWS)]
            outputs.flatten(0, -2)[state.exact_rows] = torch.cat(chunks).T
        return outputs if self._bias is None else outputs.add_(self._bias)

    def _normalize_rows(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `rows` rotated and scaled to the range -1 to 1, and the divisor of each row."""
        rotated = (rows.reshape(-1, self._rotation.shape[0]) @ self._rotation).view(rows.shape)
        magnitudes = rotated.abs().amax(dim=-1, keepdim=True).clamp_min_(1e-20)
        return rotated.div_(magnitudes), magnitudes


def quantize_model(model: torch.nn.Module) -> None:
    """Replace the linear layers of `model` with int8 ones, and convert its other parameters to float32."""
    state = ForwardState()

    def select_exact_rows(_module: object, _arguments: object, keywords: dict[str, torch.Tensor]) -> None:
        if (positions := keywords.get("position_ids")) is not None:
            state.exact_rows = (positions.flatten() < _EXACT_POSITIONS).nonzero().flatten().tolist()

    model.register_forward_pre_hook(select_exact_rows, with_kwargs=True)
    # The output layer gets other rows than `position_ids` describes.
    model.base_model.register_forward_hook(lambda *_: state.exact_rows.clear())
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        model.set_submodule(name, Int8Linear(model.get_submodule(name), state))
    model.float()
