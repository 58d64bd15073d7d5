"""Serving on several hosts: the options, signals and exit, and the main loop of a follower."""

import asyncio
import concurrent.futures
import http.server
import logging
import os
import signal
import threading
from types import FrameType
from typing import Any

from arriero.api import listeners
from arriero.backends.group.group import Group
from arriero.backends.group.rendezvous import Membership
from arriero.cli import entry
from arriero.cli.options import ServeOptions
from arriero.engine.lifecycle import SHUTTING_DOWN, BaseEngine
from arriero.errors import ArrieroError, OptionError, Setting

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_FAILURE_REPORT_SECONDS = 1


def group_of(options: ServeOptions) -> Group | None:
    hosts, index = options.hosts, options.host_index
    if index and index >= hosts:
        raise OptionError(f"--host-index is {index}, and --hosts {hosts}; count hosts from 0.")
    if hosts == 1:
        if options.coordinator:
            raise OptionError("--coordinator is for several hosts; give --hosts too.")
        return None
    if index is None or not options.coordinator:
        raise OptionError("--hosts needs --host-index and --coordinator.")
    host, _, port = options.coordinator.strip().rpartition(":")
    if not (host.strip("[]") and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
        raise OptionError("--coordinator must be HOST:PORT, with a free port of host 0.")
    if not index and int(port) in (options.port, options.grpc_port):
        raise OptionError(f"--coordinator and an API both have the port {port}; change one.")
    coordinator = host.strip("[]"), int(port)
    return Group(Membership(hosts, index, coordinator, options.join_timeout, options.host_timeout))


def wait_for_load(group: Group, loading: "concurrent.futures.Future[Any]") -> None:
    """Ends the process if the load fails, or the group does: a collective may never return."""
    while not (loading.done() or group.ended.wait(_POLL_SECONDS)):
        pass
    if loading.done() and (error := loading.exception()):
        if isinstance(error, ArrieroError):
            entry.write_termination_message(error)  # The group passes on only its text.
            group.end(str(error))
        # A collective fails when a host is lost. The group soon reports which host.
        elif not group.ended.wait(_FAILURE_REPORT_SECONDS):
            log.error("This host has failed", exc_info=error)
            group.end(f"{type(error).__name__}: {error}")
    if group.ended.is_set():
        leave(group)


def leave(group: Group) -> None:
    """Ends the process, without the frameworks' clean-up, which would wait for the other hosts."""
    group.end()
    group.wait_for_followers()
    if group.failure:
        entry.abort(group.failure)
    log.info("Stopped")
    os._exit(0)


def handle_signals(group: Group) -> None:
    """Handles SIGTERM and SIGINT on a follower, and on the leader until it starts serving.

    The work runs on new threads, as a handler may interrupt code that holds a lock.
    """
    asked = False

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal asked
        if asked or not group.ready.is_set():
            threading.Thread(target=leave, args=(group,)).start()
        else:
            log.info("Following until host 0 has drained")
            threading.Thread(target=group.ask_to_stop, daemon=True).start()
        asked = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)


def follow(group: Group, loading: "concurrent.futures.Future[Any]", options: ServeOptions) -> None:
    """Runs a follower. `loading` goes on to run the leader's steps, and ends only on an error."""
    threading.Thread(target=_serve_health, args=(group, options), daemon=True).start()
    wait_for_load(group, loading)


class _Health(http.server.BaseHTTPRequestHandler):
    timeout = 5

    def do_GET(self) -> None:
        # A follower has no metrics, but the same monitor scrapes every pod.
        self.send_response(200 if self.path in ("/health", "/metrics") else 421)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _serve_health(group: Group, options: ServeOptions) -> None:
    """Serves /health once the leader listens, as hosts on one machine may share a --port."""
    group.ready.wait()
    log.info("Ready to follow")
    try:
        listener = listeners.bind(options.host, options.port, Setting("port"))
        listener.listen()
    except (OptionError, OSError):
        log.info("Port %d is taken, so this host has no /health of its own", options.port)
        return
    log.info("Health is on port %d", listener.getsockname()[1])
    server = http.server.ThreadingHTTPServer(("", 0), _Health, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    server.serve_forever()


async def watch_group(group: Group, engine: BaseEngine, stop: asyncio.Event) -> None:
    """Stops this host when the group ends. A group cannot recover, so all its hosts restart."""
    while not (engine.failure or group.ended.is_set()):
        if group.leaving:
            stop.set()
        await asyncio.sleep(_POLL_SECONDS)
    if engine.failure != SHUTTING_DOWN:
        # A collective fails when a host is lost. The group soon reports which host.
        await asyncio.to_thread(group.ended.wait, _FAILURE_REPORT_SECONDS)
        await asyncio.to_thread(group.end, engine.failure)
        engine.stop(group.failure or SHUTTING_DOWN)
        stop.set()
