"""Decides whether a truncated response without thinking markers is thinking or an answer.

Some chat templates put the opening marker in the prompt, so truncated thinking contains no marker at all.
Only the model's finished responses show that it thinks. The rule reads them in the order in which their
requests were sent, so the result does not depend on which response arrives first.
"""

import asyncio
from collections.abc import Callable, Iterable

import orjson

from tts_async.config.endpoint import Model
from tts_async.models.types import Completion

SAMPLE_SIZE = 20  # Finished responses.
MAX_OBSERVATIONS = 256  # Requests that are searched for those responses.
_MIN_THINKING_PERCENT = 90
MAX_DETECTORS = 1024  # A method can give each request its own system message, and so its own variant.

# Whether one attempt's response has thinking. The result is None if the response does not show that.
type Observation = asyncio.Future[bool | None]


def _get_variant_key(model: Model) -> bytes:
    """Return a key of the name of `model` and of the settings that can disable its thinking."""
    return orjson.dumps(
        [model.name, model.reasoning_effort, model.extra_body, model.system, model.prompt_suffix]
    )


def is_ambiguous(result: Completion) -> bool:
    """Return whether the text of `result` could be either truncated thinking or a truncated answer."""
    return result.finish_reason == "length" and bool(result.text) and not result.thinking


class ReasoningDetector:
    """The evidence on whether one variant of a model thinks before it answers."""

    def __init__(self) -> None:
        self._observations: list[Observation] = []  # In the order of sending.

    def add_stored_responses(self, thinking_flags: Iterable[bool]) -> None:
        """Record whether each finished response of an earlier run has thinking."""
        for has_thinking in thinking_flags:
            if observation := self.start_observation():
                observation.set_result(has_thinking)

    def start_observation(self) -> Observation | None:
        """Return the observation of an attempt that is being sent, or None if there are enough."""
        if len(self._observations) >= MAX_OBSERVATIONS:
            return None
        self._observations.append(observation := asyncio.get_running_loop().create_future())
        return observation

    def finish_observation(self, observation: Observation, result: Completion | None) -> None:
        """Record the `result` of an attempt, which is None if the attempt failed.

        A truncated response is evidence only if it has both thinking and text.
        """
        if observation.done():
            return
        if result is None:  # Otherwise an outage could use up all observations.
            self._observations.remove(observation)
            observation.set_result(None)
        elif result.finish_reason != "length" or (result.thinking and result.text):
            observation.set_result(bool(result.thinking))
        else:
            observation.set_result(None)

    def stop_waiting(self) -> None:
        """Give up on the attempts in flight, so that no response that is paid for waits for them."""
        for observation in self._observations:
            if not observation.done():
                observation.set_result(None)

    async def classify_text(
        self,
        result: Completion,
        observation: Observation | None = None,
        on_wait: Callable[[Completion], None] | None = None,
    ) -> None:
        """Make the text of `result` its thinking if at least 90% of a sample of finished responses think.

        `observation` is that of `result`. This waits for attempts in flight if they could change the outcome,
        and calls `on_wait` once before it starts to wait.
        """
        while sample := self._select_sample(observation):
            pending = [item for item in sample if not item.done()]
            thinking_count = sum(1 for item in sample if item.done() and item.result())
            max_thinking_count = thinking_count + len(pending)
            if 100 * max_thinking_count < _MIN_THINKING_PERCENT * len(sample):
                return
            if not pending:
                result.text, result.thinking = "", result.text
                return
            if on_wait:
                on_wait(result)
                on_wait = None
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    def _select_sample(self, current: Observation | None) -> list[Observation]:
        """Return the first SAMPLE_SIZE observations that are pending or show whether the model thinks.

        To keep the wait short, it searches only the first SAMPLE_SIZE and those sent before `current`.
        """
        observations = self._observations
        if current:
            observations = observations[: max(SAMPLE_SIZE, observations.index(current))]
        return [item for item in observations if not item.done() or item.result() is not None][:SAMPLE_SIZE]


class ReasoningDetectors:
    """The detectors of the `MAX_DETECTORS` most recently used model variants."""

    def __init__(self) -> None:
        self._detectors: dict[bytes, ReasoningDetector] = {}  # The most recently used is last.

    def get_detector(self, model: Model) -> ReasoningDetector:
        key = _get_variant_key(model)
        previous = self._detectors.pop(key, None)
        detector = self._detectors[key] = previous or ReasoningDetector()
        if len(self._detectors) > MAX_DETECTORS:
            self._detectors.pop(next(iter(self._detectors))).stop_waiting()
        return detector

    def stop_waiting(self) -> None:
        for detector in self._detectors.values():
            detector.stop_waiting()
