"""Generates the replies of one model's concurrent requests, one token of each per forward pass."""

import logging
import threading
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from transformers import TopPLogitsWarper
from transformers.cli.serving.utils import GenerateRunner

from tts_async.models.local.cached_model import CachedModel
from tts_async.models.local.pacing import BatchPacer
from tts_async.models.local.prefix_cache import PrefixCache

CACHE_TOKENS = 16_384
_BATCH_TOKENS = 256  # Each batch reads all weights from memory, so fewer batches are faster.


@dataclass
class Generation:
    """A request in progress."""

    request_id: int
    tokens: list[int]
    """The prompt, followed by the tokens generated so far."""
    prompt_length: int
    max_new_tokens: int
    end_tokens: list[int]
    temperature: float
    top_p: float
    random: Random
    is_streamed: bool

    @property
    def is_finished(self) -> bool:
        new_token_count = len(self.tokens) - self.prompt_length
        return new_token_count >= self.max_new_tokens or self.tokens[-1] in self.end_tokens


class BatchingRunner(GenerateRunner):  # type: ignore[misc]
    """A replacement for the continuous batching of `transformers serve`.

    The original shares prefixes only between prompts, in pages of several tokens, and is designed for GPUs.
    """

    def __init__(
        self, model: Any, processor: Any, send_results: Any, *_options: object, pacer: BatchPacer
    ) -> None:
        super().__init__(model, processor, send_results)
        self._pacer = pacer
        self._cache, self._cached_model = PrefixCache(CACHE_TOKENS), CachedModel(model, CACHE_TOKENS)
        self._generations: dict[int, Generation] = {}  # By request id, oldest first.
        self._changed = threading.Condition()
        threading.Thread(target=self._run_batches, name="batches", daemon=True).start()

    def generate(
        self, request_id: int, inputs: dict[str, Any], settings: dict[str, Any], stream: bool
    ) -> None:
        """Start a request. `send_results` receives its tokens, one at a time if `stream` is true."""
        prompt, end_tokens = inputs["input_ids"], settings["eos_token_id"]
        generation = Generation(
            request_id,
            tokens=list(prompt),
            prompt_length=len(prompt),
            max_new_tokens=settings["max_new_tokens"],
            end_tokens=end_tokens if isinstance(end_tokens, list) else [end_tokens],
            temperature=settings["temperature"],
            top_p=settings["top_p"],
            random=Random(settings.get("seed")),
            is_streamed=stream,
        )
        _check_length(generation, self._cached_model.max_length)
        self.count_tokens(prompt=len(prompt))
        with self._changed:
            self._generations[request_id] = generation
            self._changed.notify()

    def cancel(self, request_id: int) -> None:
        with self._changed:
            self._generations.pop(request_id, None)

    def state(self) -> tuple[int, int, str]:
        """Return the numbers of running and waiting requests, and other text, for the server's log."""
        return len(self._generations), 0, ""

    def _run_batches(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._generations)
                generations = list(self._generations.values())
            try:
                with self._pacer.pace_batch(len(generations)):
                    self._run_batch(generations)
            except Exception as error:
                logging.getLogger(__name__).exception("A batch failed")
                self._cache.clear()  # Its new slots have no states.
                for generation in generations:
                    self._finish_generation(generation, RuntimeError(f"{type(error).__name__}: {error}"))

    def _run_batch(self, generations: list[Generation]) -> None:
        """Run one forward pass, and add a token to each of `generations` whose tokens are all cached."""
        batch = self._cache.plan_batch([generation.tokens for generation in generations], _BATCH_TOKENS)
        # The output layer needs at least one row, even if no prompt is complete yet.
        output_slots = list(set(batch.final_slots.values())) or batch.segments[0].slots[-1:]
        logits = self._cached_model.compute_logits(batch.segments, output_slots)
        for index, slot in batch.final_slots.items():
            self._add_token(generations[index], logits[output_slots.index(slot)])

    def _add_token(self, generation: Generation, logits: torch.Tensor) -> None:
        try:
            _check_length(generation, self._cached_model.max_length)
            token = sample_token(logits, generation.temperature, generation.top_p, generation.random)
        except ValueError as error:
            self._finish_generation(generation, error)
            return
        generation.tokens.append(token)
        self.count_tokens(generated=1)
        if generation.is_streamed:
            self.send_results([generation.request_id], [token], [])
        if generation.is_finished:
            reply = generation.tokens[generation.prompt_length :]
            self._finish_generation(generation, None if generation.is_streamed else reply)

    def _finish_generation(self, generation: Generation, result: list[int] | Exception | None) -> None:
        with self._changed:
            is_running = self._generations.pop(generation.request_id, None) is not None
        if is_running:
            self.send_results([], [], [(generation.request_id, result)])


def _check_length(generation: Generation, max_length: int) -> None:
    """Raise ValueError if another token would make `generation` longer than `max_length`."""
    if len(generation.tokens) >= max_length:
        raise ValueError(f"The prompt and reply exceed the maximum context length of {max_length} tokens.")


def sample_token(logits: torch.Tensor, temperature: float, top_p: float, random: Random) -> int:
    """Return a token drawn from `logits`, or the most likely one if `temperature` is 0."""
    if not logits.max().isfinite():
        raise ValueError("The model's logits contain NaN or infinity.")
    if temperature == 0:
        return int(logits.argmax())
    scores = logits / temperature
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores[None])[0]
    # One random number is enough. `torch.multinomial` draws one for every token of the vocabulary.
    cumulative = scores.softmax(dim=0).cumsum(dim=0, dtype=torch.float64)
    return int(torch.searchsorted(cumulative, random.random() * cumulative[-1], right=True))
