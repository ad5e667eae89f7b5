"""A minimal streaming client: it parses each chunk as it arrives, and stores nothing."""

import asyncio

import aiohttp
import orjson
import uvloop
from assignment import MAX_TOKENS, MODEL, URL, read_questions


async def send_request(session: aiohttp.ClientSession, question: str) -> str:
    messages, pieces, rest = [{"role": "user", "content": question}], [], b""
    body = {"model": MODEL, "messages": messages, "max_tokens": MAX_TOKENS, "stream": True}
    async with session.post(f"{URL}/chat/completions", json=body) as response:
        async for chunk in response.content.iter_any():
            *events, rest = (rest + chunk).split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]":
                    pieces.append(orjson.loads(event[6:])["choices"][0]["delta"].get("content", ""))
    return "".join(pieces)


async def main() -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        assert all(await asyncio.gather(*(send_request(session, question) for question in read_questions())))


uvloop.run(main())
