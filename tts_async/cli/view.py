"""Run the `view` command in the foreground."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import typer

from tts_async.cli.terminal import print_message, print_result
from tts_async.utils.web import ListenAddress, is_loopback, run_until_signal
from tts_async.viewer.app import serve_viewer


def create_viewer_address(host: str, port: int, *, token: bool) -> ListenAddress:
    """Return the address to listen on. It has a new access token if `token` is set or `host` is not loopback.

    The token grants read access to this run only.
    """
    return ListenAddress(host, port, secrets.token_urlsafe(24) if token or not is_loopback(host) else None)


def view_run(run_directory: Path, address: ListenAddress, *, interim: bool) -> None:
    """Serve the viewer until a signal arrives. With `interim`, analyze new answers in the background."""

    @asynccontextmanager
    async def open_server() -> AsyncIterator[None]:
        async with serve_viewer(run_directory, address, interim=interim) as url:
            print_message(f"Open this URL to view {run_directory}. Ctrl-C stops the viewer, but not the run.")
            print_result(f"{url}/?token={address.key}" if address.key else f"{url}/")
            yield

    raise typer.Exit(run_until_signal(open_server()))
