"""Converts responses and failures to stored rows, and keeps the usage totals current."""

import time
from array import array
from collections.abc import Collection, Mapping

import numpy as np
import orjson

from tts_async.config.simulator import SIMULATOR_HOST
from tts_async.methods.method import Reply
from tts_async.models.client.budget import RowSink
from tts_async.models.client.call import Call
from tts_async.models.client.usage_totals import UsageTotals
from tts_async.models.types import Completion, EventCallback, Usage
from tts_async.utils.redaction import redact_settings, redact_text


class CallRecorder:
    """The writer of `calls` and `failures` rows. Its methods raise TtsError if `sink` cannot store a row."""

    def __init__(
        self, sink: RowSink, totals: UsageTotals, secrets: Collection[str], on_event: EventCallback
    ) -> None:
        self.sink, self.totals = sink, totals
        self._secrets, self._on_event = secrets, on_event

    def with_sink(self, sink: RowSink) -> CallRecorder:
        """Return a recorder that writes to `sink`, and adds to the same totals."""
        return CallRecorder(sink, self.totals, self._secrets, self._on_event)

    def redact_message(self, message: str) -> str:
        return redact_text(message, self._secrets)

    def record_completion(self, call: Call, completion: Completion, cost: float | None) -> Reply:
        """Store the `completion` of a chat `call`, and return it as the `Reply` that a resume would read."""
        request = call.request
        logprobs = None
        if completion.logprobs:
            # Three decimals are below the noise between two GPUs, and rounding shrinks the column to a third.
            logprobs = np.float32(np.clip(completion.logprobs, -9999, 0).round(3))
        settings = request.settings
        if completion.adaptations:
            settings = dict(settings, adapted=completion.adaptations)
        tool_calls = None
        if completion.tool_calls:
            tool_calls = orjson.dumps([tool_call.to_dict() for tool_call in completion.tool_calls]).decode()
        self.record_usage(
            call,
            completion,
            cost,
            text=completion.text,
            thinking=completion.thinking,
            finish_reason=completion.finish_reason,
            resampled=completion.resampled,
            messages=call.packed_messages,
            prompt_crc=call.prompt_checksum,
            served_model=completion.served_model,
            settings=orjson.dumps(redact_settings(settings)).decode() if settings else None,
            logprobs=logprobs,
            tool_calls=tool_calls,
            reasoning_details=completion.reasoning_details,
        )
        return Reply(
            completion.text,
            completion.thinking,
            completion.finish_reason,
            request.model,
            request.key,
            logprobs=None if logprobs is None else array("f", logprobs.tobytes()),
            tool_calls=completion.tool_calls,
            reasoning_details=completion.reasoning_details,
        )

    def record_usage(self, call: Call, usage: Usage, cost: float | None, **response_columns: object) -> None:
        """Store a row for `call`, with its `usage`, `cost` and `response_columns`."""
        request = call.request
        if usage.host == SIMULATOR_HOST and not self.totals.has_simulated_calls:
            self.totals.has_simulated_calls = True
            self._on_event("simulated", {})
        row = request.to_columns()
        row.update(
            response_columns,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            cached_tokens=usage.cached_tokens,
            cost=cost,
            latency=usage.latency,
            host=usage.host,
            attempts=usage.attempts,
            reservation=call.reservation.key if call.reservation and cost is not None else None,
            time=time.time(),
        )
        self.sink("calls", row)
        sums = self.totals.get_sums(request.stage, request.model, request.role)
        sums.add_call(usage, cost or 0.0)
        self.totals.failures.pop(request.key, None)

    def record_failure(self, columns: Mapping[str, object], cause: str, message: str) -> None:
        """Record the failure of the call or answer that `columns` identifies."""
        key, message = columns["key"], self.redact_message(message)
        assert isinstance(key, int)
        self.totals.failures[key] = cause, message
        row = {**columns, "cause": cause, "message": message}
        self._on_event("call_failed", row)
        self.sink("failures", row | {"time": time.time()})
