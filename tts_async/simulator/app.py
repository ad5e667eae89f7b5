"""The simulator's HTTP routes, served on the running event loop."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import orjson
from aiohttp import web
from pydantic import ValidationError

from tts_async.config.simulator import SIMULATOR_HOST, FaultType, SimulatorSettings
from tts_async.simulator import protocol
from tts_async.simulator.embedder import embed_text
from tts_async.simulator.model import SimulatedModel
from tts_async.simulator.traffic import Traffic
from tts_async.utils.hashing import draw_stable_uniform, stable_hash

_SERVER_ERROR_MESSAGE = "The simulated server failed. Try again."


@dataclass(eq=False)
class _HttpError(Exception):
    status: int
    message: str


class Simulator:
    """A server of mock models, with OpenAI's routes and vLLM's metrics."""

    def __init__(self, settings: SimulatorSettings, model_names: Sequence[str]) -> None:
        self.url = ""
        self._settings = settings
        self._models = {name: SimulatedModel(name, settings.get_behaviour(name)) for name in model_names}
        self._traffic = Traffic(settings)
        self.stats = self._traffic.stats

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            match request.method, request.path:
                case "POST", "/v1/chat/completions":
                    return await self._handle_chat(request)
                case "POST", "/v1/embeddings":
                    return await self._handle_embeddings(request)
                case "POST", "/v1/completions":
                    return await self._handle_completion(request)
                case "POST", "/classify":
                    return await self._handle_classification(request)
                case "POST", "/tokenize":
                    return await _handle_tokenization(request)
                case "POST", "/detokenize":
                    tokens = orjson.loads(await request.content.read())["tokens"]
                    return _build_json_response(orjson.dumps({"prompt": bytes(tokens).decode()}))
                case "GET", "/v1/models":
                    return self._list_models(request)
                case "GET", "/health":
                    return web.Response()
                case "GET", "/metrics":
                    running, waiting = self.stats.running, self.stats.waiting
                    text = f"vllm:num_requests_running {running}\nvllm:num_requests_waiting {waiting}\n"
                    return web.Response(text=text)
                case "GET", "/stats":
                    return _build_json_response(orjson.dumps(self.stats))
            raise _HttpError(404, "Not Found")
        except _HttpError as error:
            return _build_json_response(protocol.encode_error(error.status, error.message), error.status)

    def _list_models(self, request: web.BaseRequest) -> web.Response:
        self._check_api_key(request)
        common_fields = {"object": "model", "owned_by": SIMULATOR_HOST}
        data = [
            {"id": name, **common_fields, "max_model_len": model.behaviour.context_length}
            for name, model in self._models.items()
        ]
        return _build_json_response(
            orjson.dumps({"object": "list", "data": data, "provider": SIMULATOR_HOST})
        )

    async def _handle_chat(self, request: web.BaseRequest) -> web.StreamResponse:
        """Wait for the simulated latency, and send the reply as one body or as a stream, with any fault."""
        body, model, (prompt,) = await self._admit_request(request, protocol.ChatRequest)
        key = stable_hash(model.name, prompt, body.seed)
        fault = self._draw_fault(key)
        await self._traffic.occupy_slot(model.sample_latency(key if body.seed is None else body.seed))
        reply = _generate_chat_reply(body, model, prompt, key)
        thinking_tokens = protocol.count_tokens(reply.thinking)
        output_tokens = thinking_tokens + protocol.count_tokens(reply.text)
        usage = self._bill_request(model, key, protocol.count_tokens(prompt), output_tokens, fault)
        usage["completion_tokens_details"] = {"reasoning_tokens": thinking_tokens}
        logprobs = reply.sample_logprobs(key) if body.logprobs else None
        if not body.stream or fault == "dropped":
            return await _send_body(request, reply.encode_body(usage, logprobs), fault)
        include_usage = body.stream_options and body.stream_options.include_usage
        deltas = reply.encode_deltas(self._settings.chunk_chars)
        deltas = reply.attach_logprobs(deltas, logprobs) if logprobs else deltas
        return await self._send_stream(
            request, deltas, reply.encode_closing_events(usage if include_usage else None), fault
        )

    async def _handle_completion(self, request: web.BaseRequest) -> web.StreamResponse:
        """Continue a prompt with a new reply, after closing any thinking that the prompt leaves open."""
        body, model, (prompt,) = await self._admit_request(request, protocol.CompletionRequest)
        key = stable_hash(model.name, prompt, body.seed)
        text = "\n" + model.generate_reply(prompt, body.seed, body.temperature)
        if prompt.rfind("<think>") > prompt.rfind("</think>"):
            text = f" {model.generate_thinking(key)}\n</think>\n{text}"
        reply = protocol.GeneratedReply.from_token_limit(body.max_tokens, model.name, "", text)
        choices = [{"text": reply.text, "finish_reason": reply.finish_reason}]
        usage, fault = await self._process_request(model, key, [prompt], output=reply.text)
        return await _send_body(request, protocol.encode_result(model.name, usage, choices=choices), fault)

    async def _handle_classification(self, request: web.BaseRequest) -> web.StreamResponse:
        """Return a random reward, which is unrelated to correctness."""
        _, model, (prompt,) = await self._admit_request(request, protocol.ChatRequest)
        key = stable_hash(model.name, prompt)
        data = [{"probs": [draw_stable_uniform("reward", key)]}]
        usage, fault = await self._process_request(model, key, [prompt])
        return await _send_body(request, protocol.encode_result(model.name, usage, data=data), fault)

    async def _process_request(
        self, model: SimulatedModel, key: int, inputs: list[str], output: str = ""
    ) -> tuple[dict[str, Any], FaultType | None]:
        """Wait for the latency of the request `key`. Return its usage, and any fault to inject."""
        fault = self._draw_fault(key)
        await self._traffic.occupy_slot(model.sample_latency(key))
        input_tokens = sum(map(protocol.count_tokens, inputs))
        return self._bill_request(model, key, input_tokens, protocol.count_tokens(output), fault), fault

    def _bill_request(
        self, model: SimulatedModel, key: int, input_tokens: int, output_tokens: int, fault: FaultType | None
    ) -> dict[str, Any]:
        """Return the `usage` field of the request `key`. Without a `fault`, add it to the statistics."""
        usage = protocol.build_usage(input_tokens, output_tokens, model.behaviour.usd_per_million)
        if not fault:
            self._traffic.record_answer(key, usage.get("cost", 0.0))
        return usage

    async def _handle_embeddings(self, request: web.BaseRequest) -> web.StreamResponse:
        body, model, texts = await self._admit_request(request, protocol.EmbeddingRequest)
        if not all(texts):
            raise _HttpError(400, "An input may not be empty.")
        usage, fault = await self._process_request(model, stable_hash(model.name, texts), texts)
        vectors = [embed_text(text, body.dimensions) for text in texts]
        return await _send_body(request, protocol.encode_embeddings(model.name, vectors, usage), fault)

    async def _admit_request[
        Body: (protocol.ChatRequest, protocol.CompletionRequest, protocol.EmbeddingRequest)
    ](self, request: web.BaseRequest, body_type: type[Body]) -> tuple[Body, SimulatedModel, list[str]]:
        """Authenticate, rate-limit and parse `request`, and return its body, model and input texts."""
        self._traffic.record_arrival()
        raw_body = await request.content.read()
        self._check_api_key(request)
        if not await self._traffic.acquire_rate_limit():
            raise _HttpError(429, "Too many requests.")
        try:
            body = body_type.model_validate_json(raw_body)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "body"
            raise _HttpError(400, f"{location}: {first_error['msg']}") from None
        if body.model not in self._models:
            raise _HttpError(404, f"The model `{body.model}` does not exist.")
        model, texts = self._models[body.model], body.get_texts()
        token_count, context_length = max(map(protocol.count_tokens, texts)), model.behaviour.context_length
        if token_count >= context_length:
            raise _HttpError(
                400,
                f"This model's maximum context length is {context_length} tokens. You sent {token_count}.",
            )
        return body, model, texts

    def _check_api_key(self, request: web.BaseRequest) -> None:
        key = self._settings.api_key
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            raise _HttpError(401, "Unauthorized")

    def _draw_fault(self, key: int) -> FaultType | None:
        """Raise the injected fault for the request `key` if it is an HTTP status, or else return it."""
        fault = self._traffic.draw_fault(key)
        if fault and fault.isdigit():
            raise _HttpError(int(fault), _SERVER_ERROR_MESSAGE)
        return fault

    async def _send_stream(
        self, request: web.BaseRequest, deltas: list[bytes], closing: list[bytes], fault: FaultType | None
    ) -> web.StreamResponse:
        """Send `deltas` and `closing` as a stream, which breaks off halfway if there is a `fault`."""
        if fault:
            deltas = deltas[: len(deltas) // 2]
            error_event = protocol.encode_event(protocol.encode_error(502, _SERVER_ERROR_MESSAGE))
            closing = [] if fault == "cut" else [error_event, protocol.DONE_EVENT]
        events, events_per_write = deltas + closing, self._settings.chunks_per_write
        self.stats.chunks += len(events)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for start in range(0, len(events), events_per_write):
            await self._traffic.wait_for_tick()
            await response.write(b"".join(events[start : start + events_per_write]))
        return _close_connection(request, response) if fault == "cut" else response


def _generate_chat_reply(
    body: protocol.ChatRequest, model: SimulatedModel, prompt: str, key: int
) -> protocol.GeneratedReply:
    """Return the reply of `model` to the request `body`, whose text is `prompt`. `key` seeds its thinking."""
    available_tokens = model.behaviour.context_length - protocol.count_tokens(prompt)
    max_tokens = min(available_tokens, body.max_completion_tokens or body.max_tokens or available_tokens)
    text = model.generate_reply(prompt, body.seed, body.temperature)
    reply = protocol.GeneratedReply.from_token_limit(
        max_tokens, model.name, model.generate_thinking(key), text
    )
    if tool_call := body.build_tool_call(model.behaviour.tool_rounds):
        return replace(reply, text="", finish_reason="tool_calls", tool_call=tool_call)
    return reply


async def _handle_tokenization(request: web.BaseRequest) -> web.Response:
    """Return one token per byte of the request's `prompt`, or else of its joined messages."""
    fields = orjson.loads(await request.content.read())
    if (text := fields.get("prompt")) is None:
        [joined_messages] = protocol.ChatRequest.model_validate(fields).get_texts()
        text = f"{joined_messages}\n\n"
    return _build_json_response(orjson.dumps({"tokens": list(text.encode())}))


async def _send_body(request: web.BaseRequest, body: bytes, fault: FaultType | None) -> web.StreamResponse:
    """Send `body` as JSON, or simulate `fault` instead."""
    if not fault:
        return _build_json_response(body)
    if fault == "error_in_200":
        return _build_json_response(protocol.encode_error(502, _SERVER_ERROR_MESSAGE))
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    if fault == "cut":
        await response.prepare(request)
        await response.write(body[: len(body) // 2])
    return _close_connection(request, response)


def _close_connection(request: web.BaseRequest, response: web.StreamResponse) -> web.StreamResponse:
    if request.transport:
        request.transport.close()
    return response


def _build_json_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")


@asynccontextmanager
async def simulate(
    settings: SimulatorSettings, model_names: Sequence[str], port: int = 0
) -> AsyncIterator[Simulator]:
    """Serve `model_names` on the running event loop, and yield the `Simulator`.

    Its `url` ends in /v1, and its `stats` are updated live.
    """
    simulator = Simulator(settings, model_names)
    # As on vLLM, a client that disconnects frees its slot.
    server = web.Server(simulator.handle_request, handler_cancellation=True, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=65_535).start()
        simulator.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield simulator
    finally:
        await runner.cleanup()
