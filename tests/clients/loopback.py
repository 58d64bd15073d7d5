"""Keeps the clients on loopback, and notes each attempt to leave it."""

import os
import socketserver
import sys
import threading

LOOPBACK = ("127.0.0.1", "::1", "localhost")
# The clients' own switches for what they would fetch or report.
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it loads any .env file that it finds.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

attempts = []
"""Clients swallow the errors of their telemetry, so refusing is not enough to fail a test."""


def _audit(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host and os.fsdecode(host) not in LOOPBACK:
        attempts.append(host)
        raise PermissionError(f"The tests may reach only loopback, not {host}.")


class _DeadEnd(socketserver.StreamRequestHandler):
    def handle(self):
        attempts.append(self.rfile.readline().decode().strip())


def confine():
    """Python's sockets are audited. Native code and child processes get a proxy to nowhere."""
    proxy = socketserver.TCPServer(("127.0.0.1", 0), _DeadEnd)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{proxy.server_address[1]}"
    proxies = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": "127.0.0.1"}
    os.environ.update(QUIET | proxies | {name.upper(): value for name, value in proxies.items()})
    sys.addaudithook(_audit)
