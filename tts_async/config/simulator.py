"""The `[endpoints.*.simulator]` table."""

from typing import Literal, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tts_async.config.section import Section

# The errors that the simulator can inject.
FaultType = Literal["429", "500", "503", "error_in_200", "dropped", "cut"]

# The `provider` that the simulator reports, by which a run is labelled as simulated.
SIMULATOR_HOST = "tts-async-simulator"


class ModelBehaviour(Section):
    """How one mock model responds."""

    attractors: int = Field(3, ge=0, le=16)  # Per problem. With 0, answers are independent of earlier ones.
    hit_by_4: float = Field(0.7, ge=0, le=1)  # The fraction of chains that are in an attractor by state 4.
    accuracy: float = Field(0.2, ge=0, le=1)  # The fraction of approaches that give the correct answer.
    wordings: int = Field(3, ge=1, le=81)  # The number of paraphrases of each approach.
    greedy: bool = False  # Whether to ignore the temperature, as some servers do.
    latency: NonNegativeFloat = 0.0  # The median, in seconds.
    latency_sigma: NonNegativeFloat = 0.0  # The standard deviation of the latency's logarithm.
    reply_chars: NonNegativeInt = 0  # Responses are padded to this length.
    thinking_chars: NonNegativeInt = 0
    tool_rounds: int = Field(1, ge=0)  # Tool calls before each reply, if the request offers tools.
    context_length: PositiveInt = 131_072
    usd_per_million: NonNegativeFloat | None = None  # For `usage.cost`. Applies to input and output tokens.


class SimulatorSettings(Section):
    """The simulated server's models, limits, streaming and fault injection."""

    default: ModelBehaviour = ModelBehaviour()  # For models that are not in `models`.
    models: dict[str, ModelBehaviour] = Field(default_factory=dict)  # By the model name in the request.
    capacity: PositiveInt | None = None  # The number of concurrent requests. Others are queued.
    requests_per_second: PositiveFloat | None = None  # Enforced with 429 responses, and not advertised.
    api_key: str | None = None
    chunk_chars: PositiveInt = 16
    chunks_per_write: PositiveInt = 8
    writes_per_second: PositiveFloat | None = None  # Per stream. Unlimited by default.
    fault_rate: float = Field(0.0, ge=0, le=1)
    faults: tuple[FaultType, ...] = Field(get_args(FaultType), min_length=1)
    fault_seed: int = 0

    def get_behaviour(self, model: str) -> ModelBehaviour:
        return self.models.get(model, self.default)
