"""A minimal voting proxy on aiohttp, with no method, limits, retries, checks or accounting."""

import asyncio
import sys
from collections import Counter

import aiohttp
import orjson
import uvloop
from aiohttp import web


async def serve_votes(url: str, port: int) -> None:
    async def fetch_sample(body: bytes) -> str:
        async with session.post(f"{url}/chat/completions", data=body) as response:
            return orjson.loads(await response.read())["choices"][0]["message"]["content"]

    async def handle_vote(request: web.BaseRequest) -> web.Response:
        request_body = orjson.loads(await request.read())
        body = orjson.dumps({"model": "m", "messages": request_body["messages"]})
        texts = await asyncio.gather(*(fetch_sample(body) for _ in range(request_body["votes"])))
        finals = [text.rpartition("\\boxed")[2] for text in texts]
        text = texts[finals.index(Counter(finals).most_common(1)[0][0])]
        return web.Response(body=orjson.dumps({"choices": [{"message": {"content": text}}]}))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        server = await asyncio.get_running_loop().create_server(web.Server(handle_vote), "127.0.0.1", port)
        await server.serve_forever()


uvloop.run(serve_votes(sys.argv[1], int(sys.argv[2])))
