"""The `[endpoints.*]` and `[models.*]` tables."""

import re
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from tts_async.config.section import Section
from tts_async.config.simulator import SimulatorSettings
from tts_async.utils.redaction import redact_settings

# Request fields that `extra_body` may not set: the budget, the seeds and the manifest depend on them.
_RESERVED_FIELDS = {
    *("model", "models", "messages", "input", "n", "seed", "stream", "stream_options"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "dimensions", "encoding_format"),
}
# Request fields that `omit` may remove.
_OPTIONAL_FIELDS = (
    *("seed", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "repeat_penalty"),
    *("presence_penalty", "frequency_penalty", "stream_options", "encoding_format", "plugins"),
)
# A model's identity is the settings that affect its responses: see `Model.get_identity`.
_IDENTITY_FIELDS = {
    *("name", "max_tokens", "temperature", "top_p", "reasoning_effort", "extra_body", "dimensions"),
}
# Stored keys hash the identity, so settings that were added later are included only when they are set.
_IDENTITY_FIELDS_IF_SET = (
    "system",
    "prompt_suffix",
    "logprobs",
    "omit",
    "thinking_markers",
    "tools",
    "reward_route",
)
# API keys such as hf_... and gsk_... are valid variable names, and `api_key_env` is stored with the run.
_API_KEY_PATTERN = re.compile(r"(?=[A-Z0-9]*[a-z])[A-Za-z0-9]{24}")
_AZURE_QUERY = re.compile(r"(api-version=[\w.-]{1,24})?")
# Providers' dashboards often show the URL of one route instead of the base URL.
_ROUTE_SUFFIX = re.compile(r"(/chat/completions|/embeddings)?/*(?=\?|$)")
# Replaces a `swap` command in a manifest. It passes validation, but names no program.
REDACTED_SWAP_COMMAND = ("", "{model}")
_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600

type Precision = Literal["int8", "bfloat16", "float32"]


@cache
def detect_default_precision() -> Precision:
    """Return "bfloat16" if the CPU has instructions for it. Emulated, it is slower than "float32"."""
    cpu_info = Path("/proc/cpuinfo")
    is_native = cpu_info.exists() and re.search(r"\b(avx512_bf16|amx_bf16)\b", cpu_info.read_text())
    return "bfloat16" if is_native else "float32"


class Endpoint(Section):
    """An OpenAI-compatible service, at one or more URLs."""

    urls: tuple[str, ...] = ()
    serve: Literal["local", "simulator"] | None = None
    simulator: SimulatorSettings = SimulatorSettings()
    api_key_env: str | None = None
    max_concurrency: PositiveInt = 256
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None
    adaptive: bool = True  # Whether to discover the rate and concurrency limits that are not configured.
    stream: bool | None = None  # The default depends on the dialect.
    dialect: str | None = None  # By default, detected from the URL or from the server's model list.
    # Whether the server holds one model at a time, or the command that loads a different model.
    swap: bool | tuple[str, ...] = False
    retries: NonNegativeInt = 6
    # The time limit for a complete response, or for the next tokens of a stream.
    timeout_seconds: float = Field(3600.0, gt=0, le=_MAX_TIMEOUT_SECONDS)
    # The time limit for the next byte of a stream.
    idle_timeout_seconds: float = Field(600.0, gt=0, le=_MAX_TIMEOUT_SECONDS)
    connect_timeout_seconds: float = Field(20.0, gt=0, le=_MAX_TIMEOUT_SECONDS)
    outage_seconds: PositiveFloat = 1800.0

    @field_validator("swap", mode="before")
    @classmethod
    def _validate_swap(cls, swap: Any) -> object:
        is_command = isinstance(swap, list | tuple) and all(isinstance(word, str) for word in swap)
        if not (isinstance(swap, bool) or (is_command and any("{model}" in word for word in swap[1:]))):
            raise ValueError('Write true, or a command and its arguments, such as ["./load.sh", "{model}"].')
        return swap

    @field_serializer("swap", when_used="json")
    def _redact_swap_command(self, swap: bool | tuple[str, ...]) -> bool | tuple[str, ...]:
        """Omit the command, which may contain a credential, because run directories are shared."""
        return swap if isinstance(swap, bool) else REDACTED_SWAP_COMMAND

    @field_validator("api_key_env")
    @classmethod
    def _validate_api_key_env(cls, name: str | None) -> str | None:
        if name is not None and (not name.isidentifier() or _API_KEY_PATTERN.search(name)):
            raise ValueError('Give the name of an environment variable, such as "VLLM_API_KEY", not the key.')
        return name

    @field_validator("urls")
    @classmethod
    def _normalize_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for parts in map(urlsplit, urls):
            if parts.username or parts.password or not _AZURE_QUERY.fullmatch(parts.query):
                raise ValueError("A URL is stored with the run, so it may hold no key. Use api_key_env.")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError('Write each URL in full, such as "http://localhost:8000/v1".')
            if parts.port == 0:  # Reading `port` also raises ValueError if it is not a number.
                raise ValueError("Give the port that the server listens on.")
        return tuple(dict.fromkeys(_ROUTE_SUFFIX.sub("", url, count=1) for url in urls))

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if bool(self.urls) == bool(self.serve):
            raise ValueError('Give either urls = ["http://host:8000/v1"] or serve = "local" or "simulator".')
        return self


class Price(Section):
    """USD per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat = 0.0

    def compute_cost(self, input_tokens: float, output_tokens: float) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1e6


class Model(Section):
    """A model served by an endpoint, with its sampling settings and its price."""

    endpoint: str
    name: str
    max_tokens: PositiveInt | None = None  # Required for every model except an embedder.
    temperature: NonNegativeFloat = 1.0
    top_p: float = Field(1.0, gt=0, le=1)
    reasoning_effort: str | None = None
    extra_body: dict[str, Any] = Field(default_factory=dict)
    dimensions: PositiveInt | None = None
    hosts: tuple[str, ...] = ()
    context_length: PositiveInt | None = None  # For servers that do not list it.
    usd_per_million: Price | None = None
    price_margin: float = Field(1.0, ge=1)  # A host may charge up to this multiple of that price.
    system: str | None = None
    prompt_suffix: str = ""
    logprobs: bool = False
    omit: tuple[str, ...] = ()  # Request fields that are not sent.
    thinking_markers: tuple[str, ...] = ()  # An opening and a closing marker, added to the built-in ones.
    # Overrides a server's default top_k, min_p and penalties. An existing run keeps its stored value.
    neutral_sampling: bool = True
    # Applies only to local endpoints. An existing run keeps its stored value.
    precision: Precision | None = None
    guard: bool = True  # Whether to stop the run if the server's behaviour would invalidate the results.
    tools: tuple[Literal["python"], ...] = Field((), max_length=1)  # Offered in every call of a method.
    max_tool_rounds: int = Field(8, ge=1, le=100)
    reward_route: Literal["classify", "pooling", "score"] | None = None  # Makes this a reward model.

    @model_validator(mode="before")
    @classmethod
    def _add_reward_defaults(cls, fields: Any) -> Any:
        """A reward model generates no text, so it needs no token limit and no checks on its text."""
        is_reward_model = isinstance(fields, dict) and fields.get("reward_route")
        return fields | {"max_tokens": 1, "guard": False} if is_reward_model else fields

    @field_validator("reasoning_effort")
    @classmethod
    def _unset_empty_effort(cls, effort: str | None) -> str | None:
        """Treat "" as unset. TOML has no null with which to override an included file's value."""
        return effort or None

    @field_validator("omit")
    @classmethod
    def _validate_omit(cls, fields: tuple[str, ...]) -> tuple[str, ...]:
        if invalid := [field for field in fields if field not in _OPTIONAL_FIELDS]:
            raise ValueError(
                f"Remove {', '.join(invalid)}. Only these can be left out: {', '.join(_OPTIONAL_FIELDS)}."
            )
        return tuple(sorted(set(fields)))

    @field_validator("thinking_markers")
    @classmethod
    def _validate_thinking_markers(cls, markers: tuple[str, ...]) -> tuple[str, ...]:
        is_pair = len(markers) == 2 and markers[0] != markers[1] and all(marker.strip() for marker in markers)
        if markers and not is_pair:
            raise ValueError('Give an opening and a closing marker, such as ["<scratch>", "</scratch>"].')
        return markers

    @field_validator("extra_body")
    @classmethod
    def _validate_extra_body(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if reserved_fields := sorted(_RESERVED_FIELDS & fields.keys()):
            raise ValueError(f"Remove {', '.join(reserved_fields)}: dedicated settings control these.")
        if not isinstance(fields.get("provider", {}), dict):
            raise ValueError('Write provider as a table, or name the hosts with hosts = ["..."].')
        return fields

    def get_identity(self) -> dict[str, Any]:
        """Return the settings that affect responses. Samples that differ in any are not comparable."""
        fields = _IDENTITY_FIELDS | {name for name in _IDENTITY_FIELDS_IF_SET if getattr(self, name)}
        if self.tools:
            fields.add("max_tool_rounds")
        identity = self.model_dump(mode="json", include=fields)
        return identity | {"extra_body": redact_settings(identity["extra_body"])}
