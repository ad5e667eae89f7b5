"""`serve` compared with optillm and its-hub, with 1,000 concurrent requests, and over 100,000 requests."""

import argparse
import asyncio
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import orjson
import psutil
import uvloop
from aiohttp import web

from benchmarks.harness import FOUR_KB, format_verdict, print_table, write_job
from benchmarks.peers.environments import ITS_HUB, OPTILLM, Peer
from tts_async.models.transport import raise_open_file_limit
from tts_async.simulator.text_generation import generate_filler
from tts_async.utils.web import ListenAddress, serve_app

VOTES, CONCURRENCY, HIGH_CONCURRENCY, LONG_REPLY_CHARS = 16, 32, 1000, 85_000
QUESTION = generate_filler(FOUR_KB, Random(0))


class MockUpstream:
    """A model server. Five of every eight replies give the number that the question starts with.

    It returns one reply per call, as the simulator does, unless `supports_n` is set. With `formulas`, each
    final answer is unique to its request, and only SymPy can compare it.
    """

    def __init__(
        self, latency: float, *, chars: int = FOUR_KB, formulas: bool = False, supports_n: bool = False
    ):
        self.url, self.calls, self.samples, self._tokens = "", 0, 0, min(chars // 4, 8000)
        self._latency, self._formulas, self._supports_n = latency, formulas, supports_n
        self._filler, self._response_counts = generate_filler(FOUR_KB, Random(1)), Counter[int]()
        self._thinking = generate_filler(chars - FOUR_KB, Random(2))  # The rest of a longer reply.

    def format_final(self, number: int) -> str:
        return f"{number} + \\pi" if self._formulas else str(number)

    async def handle_chat(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        self.calls += 1
        if body.get("n", 1) > 1 and not self._supports_n:
            return web.json_response({"error": {"message": "n must be 1."}}, status=400)
        number, choices = int(body["messages"][-1]["content"].partition(".")[0].split()[-1]), []
        for index in range(body.get("n", 1)):
            self._response_counts[number] += 1
            final = self.format_final(number + (0, 1, 0, 2, 0, 0, 3, 0)[self._response_counts[number] % 8])
            message = {
                "role": "assistant",
                "content": f"{self._filler}\nSo the answer is \\boxed{{{final}}}.",
            }
            message |= {"reasoning_content": self._thinking} if self._thinking else {}
            choices.append({"index": index, "message": message, "finish_reason": "stop"})
        await asyncio.sleep(self._latency)
        self.samples += len(choices)
        tokens = {"prompt_tokens": FOUR_KB // 4, "completion_tokens": len(choices) * self._tokens}
        reply = {"id": "0", "object": "chat.completion", "created": 0, "model": "m", "choices": choices}
        usage = tokens | {"total_tokens": sum(tokens.values())}
        return web.Response(body=orjson.dumps(reply | {"usage": usage}), content_type="application/json")

    async def list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "m"}]})

    @asynccontextmanager
    async def serve_requests(self) -> AsyncIterator[None]:
        app = web.Application()
        app.add_routes(
            [web.post("/v1/chat/completions", self.handle_chat), web.get("/v1/models", self.list_models)]
        )
        async with serve_app(app, ListenAddress()) as url:
            self.url = f"{url}/v1"
            yield


@dataclass(frozen=True)
class Server:
    label: str
    # Returns the command and its environment, given a directory, the upstream URL and a port.
    start: Callable[[Path, str, int], tuple[Sequence[str | Path], Mapping[str, str] | None]]
    fields: Mapping[str, object]  # The request fields that select the vote.


def define_own_server(label: str, *options: str, priced: bool = False, slots: int = 1024) -> Server:
    def build_command(directory: Path, url: str, port: int) -> tuple[list[str], None]:
        experiment = {"method": "parallel", "population": VOTES}
        write_job(directory, url, experiment, endpoint={"max_concurrency": slots}, priced=priced)
        return [sys.executable, "-m", "tts_async", "serve", "--port", str(port), *options], None

    return Server(label, build_command, {"model": "parallel/m"})


def define_peer_server(peer: Peer, *options: str, **fields: object) -> Server:
    return Server(
        " ".join([peer.label, *options]),
        lambda directory, url, port: (
            [*peer.build_command(url, port), *options],
            peer.build_environment(directory),
        ),
        fields,
    )


BARE = Server(
    "aiohttp alone",
    lambda directory, url, port: (
        [sys.executable, Path(__file__).parent / "peers/bare_vote.py", url, str(port)],
        None,
    ),
    {"votes": VOTES},
)


class RunningServer:
    """A server's processes, and clients that check each of its answers."""

    def __init__(self, server: Server, upstream: MockUpstream, pid: int, http: aiohttp.ClientSession) -> None:
        self._server, self._upstream, self._http = server, upstream, http
        self._process, self._numbers = psutil.Process(pid), count(10, 10)

    def read_cpu_seconds(self) -> float:
        return sum(sum(item.cpu_times()[:4]) for item in self._list_processes())

    def read_memory_mb(self, field: str = "VmRSS") -> float:
        """Return the sum of `field` over the server's processes. VmHWM is each process's peak."""
        statuses = (Path(f"/proc/{item.pid}/status").read_text() for item in self._list_processes())
        return sum(int(status.partition(f"{field}:")[2].split()[0]) for status in statuses) * 1024 / 1e6

    async def wait_until_idle(self) -> None:
        """Wait until the server and its grader processes have finished starting."""
        before = -1.0
        while (now := self.read_cpu_seconds()) - before > 0.02:
            before = now
            await asyncio.sleep(1)

    async def send_votes(self, requests: int, concurrency: int, *, stream: bool = False) -> None:
        """Send `requests` votes. Exit unless each returns the majority answer from exactly 16 samples."""
        remaining, samples = iter(range(requests)), self._upstream.samples

        async def run_client() -> None:
            for _ in remaining:
                number = next(self._numbers)
                messages = [{"role": "user", "content": f"{number}. {QUESTION}"}]
                body = orjson.dumps({**self._server.fields, "messages": messages, "stream": stream})
                async with self._http.post("chat/completions", data=body) as response:
                    reply = await response.read()
                final = orjson.dumps(f"{{{self._upstream.format_final(number)}}}")[1:-1]
                if response.status != 200 or final not in reply:
                    raise SystemExit(f"{self._server.label} answered {response.status}: {reply[-500:]!r}")

        await asyncio.gather(*(run_client() for _ in range(concurrency)))
        if (sample_count := self._upstream.samples - samples) != VOTES * requests:
            raise SystemExit(f"{self._server.label} drew {sample_count} samples for {requests} requests.")

    def _list_processes(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]


@asynccontextmanager
async def start_server(server: Server, upstream: MockUpstream) -> AsyncIterator[RunningServer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    http = aiohttp.ClientSession(
        f"http://127.0.0.1:{port}/v1/",
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(600),
    )
    async with upstream.serve_requests(), http:
        with TemporaryDirectory() as name, (log := Path(name, "output.log")).open("wb") as output:
            command, env = server.start(Path(name), upstream.url, port)
            with subprocess.Popen(command, cwd=name, env=env, stdout=output, stderr=output) as process:
                try:
                    while not _is_listening(port):
                        if process.poll() is not None:
                            raise SystemExit(f"{server.label} did not start:\n{log.read_text()[-3000:]}")
                        await asyncio.sleep(0.1)
                    yield RunningServer(server, upstream, process.pid, http)
                finally:
                    process.kill()


def _is_listening(port: int) -> bool:
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


class Cost(NamedTuple):
    ms_per_vote: float  # CPU time, after start-up.
    calls_per_vote: float
    votes_per_second: float
    peak_mb: float

    @property
    def ms_per_call(self) -> float:
        return self.ms_per_vote / self.calls_per_vote


async def measure_cost(server: Server, votes: int, **behaviour: bool) -> Cost:
    async with start_server(server, upstream := MockUpstream(0.05, **behaviour)) as running_server:
        await running_server.send_votes(CONCURRENCY, CONCURRENCY)
        await running_server.wait_until_idle()
        before, calls, started_at = running_server.read_cpu_seconds(), upstream.calls, time.monotonic()
        await running_server.send_votes(votes, CONCURRENCY)
        seconds, cpu = time.monotonic() - started_at, running_server.read_cpu_seconds() - before
        return Cost(
            1000 * cpu / votes,
            (upstream.calls - calls) / votes,
            votes / seconds,
            running_server.read_memory_mb("VmHWM"),
        )


async def compare_with_peers(votes: int) -> None:
    optillm = define_peer_server(OPTILLM, model="majority_voting-m", k=VOTES)
    capped = ("--request-budget", "1")
    own_servers = [
        define_own_server("tts-async"),
        define_own_server("tts-async with both caps", *capped, priced=True),
        define_own_server("tts-async with both caps and --store", *capped, "--store", priced=True),
    ]
    peers = [
        *(
            define_peer_server(ITS_HUB, *options, model="m", budget=VOTES)
            for options in ([], ["--unlimited"])
        ),
        optillm,
    ]
    costs = {server.label: await measure_cost(server, votes) for server in own_servers}
    costs |= {server.label: await measure_cost(server, votes // 2) for server in peers}
    costs[BARE.label] = await measure_cost(BARE, votes)
    costs[f"{optillm.label}, where the upstream takes n"] = await measure_cost(
        optillm, votes // 2, supports_n=True
    )
    costs["tts-async, on 4 new formulas per vote"] = await measure_cost(
        own_servers[0], votes // 4, formulas=True
    )
    best = min(costs[peer.label].ms_per_call for peer in peers)
    ratios = {server.label: costs[server.label].ms_per_call / best for server in own_servers}
    targets = {
        label: format_verdict(f"{ratio:.2f} of the best peer; at most 0.5", ratio <= 0.5)
        for label, ratio in ratios.items()
    }
    print_table(
        f"A majority vote of {VOTES} on one mock upstream, 4 KB each way, {CONCURRENCY} requests in flight. "
        "A call takes 50 ms. CPU is that of all the server's processes, after start-up.",
        [
            "Server",
            "CPU ms per call",
            "CPU ms per vote",
            "Calls per vote",
            "Votes per second",
            "Peak MB",
            "Target",
        ],
        (
            [
                label,
                f"{cost.ms_per_call:.2f}",
                f"{cost[0]:.1f}",
                *(f"{item:.0f}" for item in cost[1:]),
                targets.get(label, ""),
            ]
            for label, cost in costs.items()
        ),
    )


async def measure_high_concurrency() -> None:
    rows = []
    for label, chars, slots, options in [
        ("4 KB", FOUR_KB, 1024, ()),
        ("4 KB", FOUR_KB, 4096, ("--store",)),
        ("85 KB, as thinking", LONG_REPLY_CHARS, 1024, ()),
    ]:
        async with start_server(
            define_own_server("tts-async", *options, priced=True, slots=slots), MockUpstream(2, chars=chars)
        ) as running_server:
            await running_server.wait_until_idle()
            before, started_at = running_server.read_cpu_seconds(), time.monotonic()
            await running_server.send_votes(HIGH_CONCURRENCY, HIGH_CONCURRENCY, stream=True)
            seconds, read_memory_mb = time.monotonic() - started_at, running_server.read_memory_mb("VmHWM")
            ms = 1000 * (running_server.read_cpu_seconds() - before) / (VOTES * HIGH_CONCURRENCY)
            bound = 2 * -(-VOTES * HIGH_CONCURRENCY // slots)
        cells = f"{seconds:.0f} ({bound})", f"{ms:.2f}", f"{read_memory_mb:.0f}"
        rows.append(
            [
                label,
                f"{slots:,}",
                " ".join(options),
                *cells,
                format_verdict("under 1,000 MB", read_memory_mb < 1000),
            ]
        )
    print_table(
        f"{HIGH_CONCURRENCY:,} streamed votes of {VOTES} at once, with no error. A call takes 2 s.",
        [
            "Replies",
            "max_concurrency",
            "Options",
            "Seconds (at best)",
            "CPU ms per call",
            "Peak MB",
            "Target",
        ],
        rows,
    )


async def measure_memory_growth(requests: int) -> None:
    rows = []
    for options, size in ((), requests), (("--store",), requests // 5):
        async with start_server(
            define_own_server("tts-async", *options, priced=True), MockUpstream(0.01)
        ) as running_server:
            sizes, before = [], running_server.read_cpu_seconds()
            for _ in range(10):
                await running_server.send_votes(size // 10, 64)
                sizes.append(running_server.read_memory_mb())
            ms = 1000 * (running_server.read_cpu_seconds() - before) / (VOTES * size)
        growth = min(sizes[-3:]) / min(sizes[1:4]) - 1
        memory_cells = (f"{sizes[tenth - 1]:.0f}" for tenth in (1, 2, 5, 8, 10))
        target = format_verdict(
            f"{growth:+.1%} from the 2nd to 4th tenths to the last three; at most 5%", growth <= 0.05
        )
        rows.append([" ".join(options), f"{size:,}", *memory_cells, f"{ms:.2f}", target])
    print_table(
        f"Memory in MB after a share of the requests: votes of {VOTES}, 64 at once.",
        ["Options", "Requests", "10%", "20%", "50%", "80%", "100%", "CPU ms per call", "Target"],
        rows,
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="beside the peers; 0 skips them")
    parser.add_argument("--no-crowd", action="store_true")
    parser.add_argument("--lasting", type=int, default=100_000, help="requests for the memory; 0 skips it")
    arguments = parser.parse_args()
    raise_open_file_limit(8192)
    if arguments.requests:
        await compare_with_peers(arguments.requests)
    if not arguments.no_crowd:
        await measure_high_concurrency()
    if arguments.lasting:
        await measure_memory_growth(arguments.lasting)


if __name__ == "__main__":
    uvloop.run(main())
