"""Streamed chunks that `generate` processes per CPU second, compared with other clients."""

import argparse
import asyncio
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import (
    Measurement,
    fetch_verified_stats,
    measure_command,
    measure_generate,
    print_table,
    write_job,
    write_problems,
)
from benchmarks.peers.environments import PEERS, Peer
from tts_async.config.simulator import ModelBehaviour, SimulatorSettings
from tts_async.simulator.server import serve_simulator

STREAMS, CHUNKS_PER_SECOND, CHUNK_CHARS = 512, 50, 4

Client = Callable[[Path, str], Awaitable[Measurement]]


async def run_streaming_job(directory: Path, url: str) -> Measurement:
    write_job(directory, url, {"method": "direct"}, endpoint={"max_concurrency": STREAMS, "stream": True})
    return await measure_generate(directory)


async def run_bare_aiohttp(directory: Path, url: str) -> Measurement:
    script = Path(__file__).parent / "peers/with_aiohttp.py"
    return await measure_command([sys.executable, script, url, str(STREAMS)], directory)


def make_peer_client(peer: Peer) -> Client:
    return lambda directory, url: peer.run(directory, url, STREAMS, "stream")


async def run_trial(client: Client, streams: int, chunks: int) -> tuple[Measurement, int]:
    settings = SimulatorSettings(
        default=ModelBehaviour(reply_chars=chunks * CHUNK_CHARS),
        chunk_chars=CHUNK_CHARS,
        chunks_per_write=1,
        writes_per_second=CHUNKS_PER_SECOND,
    )
    async with serve_simulator(settings, ["m"]) as url:
        with TemporaryDirectory() as name:
            write_problems(Path(name), streams)
            measured = await client(Path(name), url)
        sent_count = (await fetch_verified_stats(url, streams)).chunks
    if sent_count < streams * chunks:
        raise SystemExit(f"The server streamed {sent_count:,} chunks of {streams * chunks:,}.")
    return measured, sent_count


async def main() -> None:
    streaming_peers = {peer.name: peer for peer in PEERS if peer.streams}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=2000, help="chunks per response")
    parser.add_argument("--peers", nargs="*", choices=streaming_peers, default=streaming_peers)
    arguments = parser.parse_args()
    clients: dict[str, Client] = {"tts-async": run_streaming_job, "aiohttp alone": run_bare_aiohttp}
    clients |= {
        streaming_peers[name].label: make_peer_client(streaming_peers[name]) for name in arguments.peers
    }
    rows, own_cpu_seconds = [], 0.0
    for label, client in clients.items():
        await run_trial(client, 2, 1)  # Installs, compiles and warms the file cache.
        measured, sent_count = await run_trial(client, STREAMS, arguments.chunks)
        cpu_seconds = measured.cpu_seconds
        own_cpu_seconds = own_cpu_seconds or cpu_seconds
        rows.append(
            [
                label,
                f"{measured.seconds:.0f}",
                f"{cpu_seconds:.1f}",
                f"{sent_count / cpu_seconds:,.0f}",
                f"{cpu_seconds / own_cpu_seconds:.1f}×",
            ]
        )
    print_table(
        f"{STREAMS} concurrent streams from the simulator, each of {arguments.chunks:,} one-token chunks at "
        f"{CHUNKS_PER_SECOND} per second, start-up included. Sending them takes "
        f"{arguments.chunks / CHUNKS_PER_SECOND:.0f} s.",
        ["Client", "Seconds", "CPU seconds", "Chunks per CPU second", "CPU relative to tts-async"],
        rows,
    )


if __name__ == "__main__":
    asyncio.run(main())
