"""Runs a serving process: binds ports, loads the model, serves, drains and exits."""

import asyncio
import concurrent.futures
import contextlib
import gc
import logging
import os
import signal
import threading
import time
from typing import TYPE_CHECKING, NoReturn

import uvloop

from arriero.api import listeners
from arriero.api.loading import LoadingServer
from arriero.cli.heap import trim_heap
from arriero.cli.options import ServeOptions
from arriero.errors import OptionError, Setting
from arriero.planning.backends import BACKENDS

if TYPE_CHECKING:
    from arriero.api.served_model import Served
    from arriero.api.server import Server
    from arriero.backends.group.group import Group

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_FAIL_FAST_SECONDS = 0.1


def serve(options: ServeOptions, on_tcp: bool = True) -> NoReturn:
    started = time.monotonic()
    gc.disable()  # Imports make many objects and little garbage.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: _exit())
    group = None
    if options.hosts > 1 or options.host_index or options.coordinator:
        from arriero.cli import hosts

        group = hosts.group_of(options)
    if group:
        hosts.handle_signals(group)
    if group and not group.leads:
        gc.enable()
        hosts.follow(group, _start_loading(options, group), options)
    if on_tcp and options.port and options.port == options.grpc_port:
        raise OptionError(f"--port and --grpc-port are both {options.port}; change one.")
    http = listeners.bind(options.host, options.port, Setting("port")) if on_tcp else None
    grpc = listeners.bind(options.host, options.grpc_port, Setting("grpc_port")) if on_tcp else None
    shard_socket = listeners.shard_socket(options.uds_path) if options.uds_path else None
    loading_server = None
    if http:
        listeners.start_listening(http, options.host, Setting("port"))
        loading_server = LoadingServer(http)

    loading = _start_loading(options, group)
    if not group:
        with contextlib.suppress(TimeoutError):
            loading.result(_FAIL_FAST_SECONDS)

    from arriero.api.server import Server, ServerSettings  # While the weights load.

    gc.enable()  # Converting or compiling may go on for long, and does make garbage.
    if group:
        hosts.wait_for_load(group, loading)
    model = loading.result()
    settings = ServerSettings(
        http,
        grpc,
        shard_socket,
        options.payload_limit,
        options.cors_allow_origin or ("*",),
        options.shard_idle_timeout,
        options.drain_timeout,
        options.request_memory,
        options.max_connections,
        host=options.host,
        shard_chunking=not on_tcp,
    )
    trim_heap(keep_trimming=BACKENDS[model.engine.description.backend].trims_heap)
    uvloop.run(_run(Server(model, settings), model, started, group, loading_server))
    if group:
        hosts.leave(group)
    _exit()


def _start_loading(
    options: ServeOptions, group: "Group | None"
) -> "concurrent.futures.Future[Served]":
    """Loads on a thread, as signal handlers cannot run while the main thread is in llama.cpp."""
    from arriero.cli.assembly import build_served_model

    def load() -> None:
        try:
            loading.set_result(build_served_model(options, group))
        except BaseException as error:
            loading.set_exception(error)

    loading: concurrent.futures.Future[Served] = concurrent.futures.Future()
    threading.Thread(target=load, daemon=True).start()
    return loading


async def _run(
    server: "Server",
    model: "Served",
    started: float,
    group: "Group | None",
    loading_server: LoadingServer | None,
) -> None:
    stop, signalled = asyncio.Event(), False

    def on_signal() -> None:
        nonlocal signalled
        if signalled:  # A second signal. `stop` alone may have been set by another host.
            server.abort_drain()
        signalled = True
        stop.set()
        model.stop_waiting()

    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    async with server.running(loading_server.hand_over if loading_server else None):
        if group:
            from arriero.cli.hosts import watch_group

            watcher = asyncio.create_task(watch_group(group, model.engine, stop))
            group.announce_ready()
        log.info("Ready after %.1f s", time.monotonic() - started)
        await stop.wait()
    if group:
        watcher.cancel()


def _exit() -> NoReturn:
    """Exits without the interpreter's clean-up, which would wait for a thread inside llama.cpp."""
    log.info("Stopped")
    os._exit(0)
