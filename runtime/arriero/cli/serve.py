"""The life of a serving process: claim ports, load, serve, drain, exit."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import uvloop

from arriero.api import listeners
from arriero.cli.options import ServeOptions
from arriero.errors import OptionError

if TYPE_CHECKING:
    from arriero.api.server import Server
    from arriero.api.service import Service

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_QUICK_REFUSAL_SECONDS = 0.1


def serve(options: ServeOptions, on_tcp: bool = True) -> NoReturn:
    started = time.monotonic()
    gc.disable()  # Imports make many objects and little garbage.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: _exit())
    if on_tcp and options.port and options.port == options.grpc_port:
        raise OptionError(f"--port and --grpc-port are both {options.port}; change one.")
    http = listeners.bind(options.host, options.port, "--port") if on_tcp else None
    grpc = listeners.bind(options.host, options.grpc_port, "--grpc-port") if on_tcp else None
    shard_socket = listeners.shard_socket(options.uds_path) if options.uds_path else None

    from arriero.cli.assembly import build_service

    # On a thread, because signals wait while the main one is inside llama.cpp.
    loading: concurrent.futures.Future[Service] = concurrent.futures.Future()
    threading.Thread(
        target=_load, args=(lambda: build_service(options), loading), daemon=True
    ).start()
    with contextlib.suppress(TimeoutError):
        loading.result(_QUICK_REFUSAL_SECONDS)

    from arriero.api.server import Server, ServerSettings  # While the weights load.

    gc.enable()  # Converting or compiling may go on for long, and does make garbage.
    service = loading.result()
    settings = ServerSettings(
        http,
        grpc,
        shard_socket,
        options.payload_limit,
        options.cors_allow_origin or ("*",),
        options.shard_idle_timeout,
        options.drain_timeout,
    )
    _settle_memory()
    uvloop.run(_run(Server(service, settings), started))
    _exit()


def _load(build: "Callable[[], Service]", loading: "concurrent.futures.Future[Service]") -> None:
    try:
        loading.set_result(build())
    except BaseException as error:
        loading.set_exception(error)


def _settle_memory() -> None:
    """Hands back what loading used, and spares later collections the objects that stay."""
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


async def _run(server: "Server", started: float) -> None:
    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():
            server.hurry()
        stop.set()

    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    async with server.running():
        log.info("Ready after %.1f s", time.monotonic() - started)
        await stop.wait()


def _exit() -> NoReturn:
    """Skips the interpreter's clean-up, which would wait for a thread inside llama.cpp."""
    log.info("Stopped")
    os._exit(0)
