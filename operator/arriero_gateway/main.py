"""The `arriero-gateway` command."""

import argparse
import asyncio
import contextlib
import dataclasses
import logging
import signal
import socket
import sys
from collections.abc import Callable
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError

from arriero.net.files import SPARE_CONNECTIONS, connection_limits, raise_file_limit
from arriero.net.listener import listen
from arriero_gateway.app import Gateway
from arriero_gateway.catalog import Catalog, FixedCatalog
from arriero_gateway.replicas import new_session
from arriero_gateway.serving import serving
from arriero_gateway.settings import NAME, Settings

logger = logging.getLogger("arriero_gateway")

_FIXED_HOLD_SECONDS = 5  # Nothing says that a fixed replica is on its way.
_OWN_FILES = 128  # Watches, probes and scrapes.


def _whole(least: int, most: int = 1 << 40) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"give a whole number from {least} to {most}")
        return int(text)

    return parse


def _upstream(text: str) -> str:
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        plain = (
            url.hostname and url.port != 0 and not ("@" in url.netloc or url.query or url.fragment)
        )
        if plain and url.scheme in ("http", "https"):
            return url.geturl().rstrip("/").removesuffix("/v1")
    raise argparse.ArgumentTypeError("write it as http://HOST:PORT, with no password or query")


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=NAME,
        description="One OpenAI-style endpoint for all InferenceServices. Outside a pod, it uses "
        "the cluster in KUBECONFIG.",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=_whole(0, 65535), default=8080, help="(default: %(default)s)")
    add(
        "--upstream",
        dest="upstreams",
        metavar="URL",
        type=_upstream,
        action="append",
        help="a fixed replica of one model, in place of a cluster; may be repeated",
    )
    add("--namespace", dest="namespaces", action="append", help="may be repeated (default: all)")
    add("--default-namespace", help="where a bare model name is looked up (default: default)")
    for name, least, about in (
        ("hold_seconds", 0, f"how long a request may wait; {_FIXED_HOLD_SECONDS} with --upstream"),
        ("max_held", 0, "how many requests may wait for one model"),
        ("max_retries", 0, "how many lost replicas a request may outlive"),
        ("stall_seconds", 1, "how long a replica's stream may be silent"),
        ("max_concurrent_requests", 1, "for all models together"),
        ("payload_limit", 1, "the bytes of a request's body"),
        ("buffer_bytes", 1, "for all bodies and all streams' tokens together"),
        ("drain_seconds", 0, "how long requests may go on after SIGTERM"),
        ("head_seconds", 1, "how long a request's headers may take"),
        ("write_seconds", 1, "how long a client may leave its reply unread"),
    ):
        about += f" (default: {getattr(Settings, name)})"
        add(f"--{name.replace('_', '-')}", type=_whole(least), metavar="N", help=about)
    about = f"from clients (default: --max-concurrent-requests plus {SPARE_CONNECTIONS})"
    add("--max-connections", type=_whole(2), metavar="N", help=about)
    arguments = parser.parse_args(argv)
    if arguments.upstreams and (arguments.namespaces or arguments.default_namespace):
        parser.error("--upstream uses no cluster: leave out --namespace and --default-namespace")
    return arguments


def settings_from(arguments: argparse.Namespace) -> Settings:
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)}
    defaults = {"hold_seconds": _FIXED_HOLD_SECONDS} if arguments.upstreams else {}
    return Settings(**defaults | {name: n for name, n in values.items() if n is not None})


def _within_file_limit(settings: Settings) -> tuple[Settings, int]:
    """Also gives the cap on connections. Each may have another, to a replica."""
    files, wanted = raise_file_limit(), settings.max_concurrent_requests
    caps = connection_limits(files // 2, _OWN_FILES, wanted, settings.max_connections)
    if caps.requests < wanted:
        logger.warning(caps.shortfall_warning(files))
    return dataclasses.replace(settings, max_concurrent_requests=caps.requests), caps.connections


def _listening(host: str, port: int) -> list[socket.socket]:
    """On each address of the host, as localhost may have two."""
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        addresses = dict.fromkeys((family, address) for family, *_, address in found)
        sockets = [socket.create_server(address, family=family) for family, address in addresses]
        for bound in sockets:
            listen(bound)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "the address cannot be used"
        sys.exit(f"Cannot listen on {host}:{port} ({reason}): change --port or --host.")
    return sockets


async def _serve(arguments: argparse.Namespace) -> None:
    settings, max_connections = _within_file_limit(settings_from(arguments))
    async with new_session() as session:
        catalog: Catalog
        if arguments.upstreams:
            catalog = FixedCatalog(session, arguments.upstreams)
        else:
            from arriero_gateway.cluster.catalog import ClusterCatalog  # Slow to import.

            default = arguments.default_namespace or "default"
            catalog = await ClusterCatalog.watching(session, arguments.namespaces, default)
        gateway = Gateway(catalog, settings)
        listening = _listening(arguments.host, arguments.port)
        async with serving(gateway.app, listening, max_connections, settings.deadlines):
            stop = asyncio.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            logger.info("The gateway is on http://%s:%d", *listening[0].getsockname()[:2])
            await stop.wait()
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)  # A second one ends it at once.
            await gateway.drain()


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its text, which may hold a key."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logger.setLevel(logging.INFO)
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    asyncio.run(_serve(arguments))
