"""A vLLM executor with no model: it generates random replies, and sleeps for the modelled GPU time.

Start `vllm serve` with `--distributed-executor-backend modelled_gpu.ModelledGpu`. Everything above the
forward pass is vLLM's own. Written against vLLM 0.36.0, whose executor interface is private.
"""

import json
import math
import random
import re
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

_WORDS = "so we count the cases and each sum is even then take a path with one more step by induction"


@dataclass(frozen=True)
class Settings:
    """The keys of `--additional-config`. The costs are a guess at a 16-bit 8B model on an H100."""

    kv_blocks: int = 28_000
    median_words: int = 150  # A word is a token.
    sigma: float = 0.6
    thinking: float = 0.0  # The share of a reply between <think> and </think>.
    calls_tools: bool = False  # Whether to call `look_up` once, if the prompt lists tools.
    step_seconds: float = 6e-3
    token_seconds: float = 25e-6  # For each token computed, in prefill or decode.
    kv_read_seconds: float = 45e-9  # For each token in the context of a scheduled request.
    time_scale: float = 1.0  # Seconds slept for each modelled second.
    trace: str = "/dev/null"  # Gets a line of JSON for each step.


@dataclass
class RequestState:
    prompt_length: int
    reply: list[int]
    token_count: int = 0  # Tokens of the prompt and of the reply so far.
    max_computed: int = 0  # The most tokens ever computed. A preemption may discard them.


class ModelledGpu(Executor):
    def _init_executor(self) -> None:
        self._settings = Settings(**cast(dict[str, Any], self.vllm_config.additional_config))
        self._tokenizer = cached_tokenizer_from_config(self.model_config)
        self._requests: dict[str, RequestState] = {}
        self._trace = Path(self._settings.trace).open("a", buffering=1)  # noqa: SIM115

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the single worker's result for `method`. Other methods are no-ops."""
        spec = AttentionSpec(self.cache_config.block_size, num_kv_heads=1, head_size=1, dtype=torch.float16)
        answers = {
            "get_supported_tasks": ("generate",),
            "get_supported_kv_cache_layouts": ["LBNHC"],
            "get_kv_cache_layer_configs": {"layer": KVCacheLayerConfig(FullAttentionManager.config(), spec)},
            "determine_available_memory": self._settings.kv_blocks * spec.page_size_bytes,
            "compile_or_warm_up_model": CompilationTimes(0.0, 0.0),
        }
        return [answers.get(method)]

    def check_health(self) -> None:
        pass

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Any:
        output = self._run_step(scheduler_output)
        future: Future[ModelRunnerOutput] = Future()
        future.set_result(output)
        return future if non_block else output

    def _run_step(self, batch: SchedulerOutput) -> ModelRunnerOutput:
        for request_id in batch.finished_req_ids:
            self._requests.pop(request_id, None)
        cached = batch.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in batch.scheduled_new_reqs:  # Preempted requests come back this way too.
            if new.req_id not in self._requests:
                self._requests[new.req_id] = RequestState(new.prompt_len, self._generate_reply(new))
            self._requests[new.req_id].token_count = len(new.prefill_token_ids)
            starts[new.req_id] = new.num_computed_tokens

        sampled: list[list[int]] = []
        decoded = recomputed = kv_read = 0
        for request_id, count in batch.num_scheduled_tokens.items():
            state, start = self._requests[request_id], starts[request_id]
            end = start + count
            kv_read += end
            recomputed += max(0, min(end, state.max_computed) - start)
            state.max_computed = max(state.max_computed, end)
            if end < state.token_count:  # In the middle of a chunked prefill.
                sampled.append([])
                continue
            decoded += end > state.prompt_length
            sampled.append([state.reply[min(end - state.prompt_length, len(state.reply) - 1)]])
            state.token_count += 1

        if tokens := batch.total_num_scheduled_tokens:
            costs = self._settings
            seconds = costs.step_seconds + tokens * costs.token_seconds + kv_read * costs.kv_read_seconds
            row = {"time": time.time(), "seconds": seconds, "running": len(sampled), "kv_read": kv_read}
            row |= {"prefill": tokens - decoded, "decode": decoded, "recomputed": recomputed}
            print(json.dumps(row), file=self._trace)
            time.sleep(seconds * costs.time_scale)
        return ModelRunnerOutput(list(batch.num_scheduled_tokens), sampled_token_ids=sampled)

    def _generate_reply(self, request: NewRequestData) -> list[int]:
        settings, params = self._settings, request.sampling_params
        assert params is not None
        seed = (request.req_id if params.seed is None else params.seed) if params.temperature else 0
        # The length depends on the seed alone, so that two sets of prompts can be compared on equal work.
        length = math.ceil(settings.median_words * random.Random(seed).lognormvariate(0, settings.sigma))
        rng = random.Random(f"{seed} {request.prompt_token_ids}")
        words, thinking_length = rng.choices(_WORDS.split(), k=length), int(length * settings.thinking)
        thought = f"<think>\n{' '.join(words[:thinking_length])}\n</think>\n\n" if thinking_length else ""
        text = f"{thought}{' '.join(words[thinking_length:])} \\boxed{{{rng.choice((408, 1728, 67840, 7))}}}"
        if settings.calls_tools and "<tools>" in (prompt := self._tokenizer.decode(request.prompt_token_ids)):
            # The second reply repeats the earlier turn, so that a test can see how it was rendered.
            _, is_called, turns = prompt.partition("<|im_start|>assistant\n<think>")
            call = '<tool_call>\n{"name": "look_up", "arguments": {"key": "a"}}\n</tool_call>'
            text = thought + (re.sub(r"[^\w .]", " ", turns) if is_called else call)
        return [*self._tokenizer.encode(text, add_special_tokens=False), self._tokenizer.eos_token_id]
