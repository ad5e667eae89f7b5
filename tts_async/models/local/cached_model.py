"""Runs a transformers model on the batches of a `PrefixCache`, and stores each slot's states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tts_async.models.local.prefix_cache import Segment

_ATTENTION_NAME = "tts_async_cached"
# Other layers, such as state-space ones, would carry state from one sequence of a batch into the next.
_SUPPORTED_LAYERS = {"full_attention", "sliding_attention"}
_UNSUPPORTED_ATTENTION_OPTIONS = ("softcap", "position_bias", "s_aux")


class CachedModel:
    """A wrapper of `model` that keeps the keys, values and last hidden state of `capacity` tokens."""

    def __init__(self, model: Any, capacity: int) -> None:
        layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
        if not (model.is_backend_compatible() and layer_types <= _SUPPORTED_LAYERS):
            raise ValueError(
                f"The local server does not support the layers of {type(model).__name__}. Use vLLM."
            )
        self._model, self._capacity = model, capacity
        self.max_length = _get_max_length(model.config.get_text_config(), capacity)
        # One tensor, with a row for each slot, per call of `_store_states` in a pass. They are not indexed by
        # layer, because some models compute attention twice in one layer.
        self._states: list[torch.Tensor] = []
        # The current forward pass.
        self._store_count = 0
        self._segments: Sequence[Segment] = ()
        self._segment_slots: list[torch.Tensor] = []
        self._new_slots: torch.Tensor = torch.empty(0)
        self._output_slots: torch.Tensor = torch.empty(0)
        self._masks: dict[tuple[int, int | None], list[torch.Tensor | None]] = {}

        AttentionInterface.register(_ATTENTION_NAME, self._attend)
        model.set_attn_implementation(_ATTENTION_NAME)
        model.get_decoder().register_forward_hook(self._select_hidden_states)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def compute_logits(self, segments: Sequence[Segment], output_slots: Sequence[int]) -> torch.Tensor:
        """Compute the new tokens of `segments`, and return one row of logits for each of `output_slots`."""
        tokens: list[int] = []
        positions: list[int] = []
        new_slots: list[int] = []
        for segment in segments:
            start = len(segment.slots) - len(segment.new_tokens)
            tokens += segment.new_tokens
            positions += range(start, len(segment.slots))
            new_slots += segment.slots[start:]
        self._segments, self._masks, self._store_count = segments, {}, 0
        self._segment_slots = [torch.tensor(segment.slots) for segment in segments]
        self._new_slots, self._output_slots = torch.tensor(new_slots), torch.tensor(output_slots)
        outputs = self._model(
            input_ids=torch.tensor([tokens]), position_ids=torch.tensor([positions]), use_cache=False
        )
        return outputs.logits[0].float()

    def _store_states(self, new_states: torch.Tensor) -> torch.Tensor:
        """Write `new_states` to the new tokens' slots of the pass's next tensor, and return that tensor."""
        if self._store_count == len(self._states):
            self._states.append(new_states.new_empty(self._capacity, *new_states.shape[1:]))
        states = self._states[self._store_count]
        self._store_count += 1
        return states.index_copy_(0, self._new_slots, new_states)

    def _select_hidden_states(self, _decoder: object, _inputs: object, outputs: Any) -> None:
        """Give the output layer the hidden states of the output slots, whichever pass computed them."""
        hidden_states = self._store_states(outputs.last_hidden_state[0])
        outputs.last_hidden_state = hidden_states[self._output_slots][None]

    def _attend(
        self, _layer: object, query: Any, key: Any, value: Any, _mask: None, **options: Any
    ) -> tuple[torch.Tensor, None]:
        """Compute each segment's attention to its own prefix.

        `query`, `key` and `value` have the shape (1, heads, new tokens of all segments, head size).
        """
        for name in _UNSUPPORTED_ATTENTION_OPTIONS:
            if options.get(name) is not None:
                raise ValueError(f"The local server does not support attention with `{name}`. Use vLLM.")
        sizes = [key.shape[-1], value.shape[-1]]
        cached = self._store_states(torch.cat([key, value], dim=-1).permute(2, 0, 1, 3))
        # The query heads that share a key head become rows of one head, so that keys need not be repeated.
        group_size = query.shape[1] // key.shape[1]
        rows = query.unflatten(1, (-1, group_size)).transpose(2, 3).flatten(2, 3)
        queries = rows.split([len(segment.new_tokens) * group_size for segment in self._segments], dim=2)
        masks = self._get_masks(group_size, options.get("sliding_window"))
        outputs = []
        for segment_query, slots, mask in zip(queries, self._segment_slots, masks, strict=True):
            keys, values = cached.index_select(0, slots).permute(1, 2, 0, 3).split_with_sizes(sizes, dim=-1)
            outputs.append(
                scaled_dot_product_attention(segment_query, keys, values, mask, scale=options.get("scaling"))
            )
        return torch.cat(outputs, dim=2).unflatten(2, (-1, group_size)).transpose(1, 2).flatten(2, 3), None

    def _get_masks(self, group_size: int, window: int | None) -> list[torch.Tensor | None]:
        """Return each segment's attention mask. The layers of one forward pass share them."""
        if (group_size, window) not in self._masks:
            masks = [_build_mask(segment, group_size, window) for segment in self._segments]
            self._masks[group_size, window] = masks
        return self._masks[group_size, window]


def _get_max_length(config: Any, capacity: int) -> int:
    """Return the most tokens, up to `capacity`, that one sequence of the model with `config` may have.

    Dynamic rotary embeddings and LongRoPE rescale all positions of a batch once its longest sequence exceeds
    a threshold. One long request would then corrupt the other requests and the cache.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return min(capacity, int(rope["original_max_position_embeddings"]))
    return min(capacity, getattr(config, "max_position_embeddings", None) or capacity)


def _build_mask(segment: Segment, group_size: int, window: int | None) -> torch.Tensor | None:
    """Return which tokens each new token of `segment` attends to, in `group_size` equal rows per token.

    A token attends to the last `window` tokens up to itself. None means that nothing is masked.
    """
    if len(segment.new_tokens) == 1 and window is None:
        return None
    positions = torch.arange(len(segment.slots))
    distances = positions[-len(segment.new_tokens) :, None] - positions
    is_visible = (distances >= 0) & (distances < (window or len(positions)))
    return is_visible.repeat_interleave(group_size, dim=0)
