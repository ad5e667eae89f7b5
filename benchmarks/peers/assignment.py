"""The inputs of every peer's script. These scripts run in the peers' environments, not the project's."""

import json
import socket
import sys
from pathlib import Path
from typing import Any

URL, IN_FLIGHT = sys.argv[1], int(sys.argv[2])
STREAM = sys.argv[3:] == ["stream"]
TOOLS = sys.argv[3:] == ["tools"]
MODEL, MAX_TOKENS = "m", 8192


def read_questions() -> list[str]:
    with Path("problems.jsonl").open() as file:
        return [json.loads(line)["question"] for line in file]


def _resolve_loopback_only(host: str, *arguments: Any, **options: Any) -> Any:
    if host != "127.0.0.1":
        raise socket.gaierror(f"The benchmark stays on loopback, so {host} is not looked up.")
    return _getaddrinfo(host, *arguments, **options)


_getaddrinfo, socket.getaddrinfo = socket.getaddrinfo, _resolve_loopback_only
