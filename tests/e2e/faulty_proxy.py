"""The API server on loopback, behind a proxy that a test can make misbehave."""

import contextlib
import json
import os
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx


class FaultyProxy:
    def __init__(self, kubeconfig):
        """Writes a kubeconfig for itself at that path."""
        self.refusing = False  # Answers 429.
        self.flowing = threading.Event()  # Clear it to stall everything.
        self.flowing.set()
        self.drop_events = False  # Watches stay open, and bring nothing.
        self.end_watches = False  # Watches end at once, with no error and no event.
        self.disconnect = False  # Each connection is closed in place of its next bytes.
        self.after_write = lambda: None  # Runs when a write is stored, before the reply.
        self.writes = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self

        config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
        real = config["clusters"][0]["cluster"]
        self.upstream = httpx.Client(
            base_url=real["server"],
            verify=ssl.create_default_context(cafile=real["certificate-authority"]),
            headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
            timeout=None,
            limits=httpx.Limits(max_connections=None),
        )
        config["clusters"][0]["cluster"] = {
            "server": f"http://127.0.0.1:{self._server.server_port}"
        }
        kubeconfig.write_text(json.dumps(config))

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _forward(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.flowing.wait()
        with contextlib.suppress(ConnectionError, httpx.TransportError):
            if proxy.disconnect:
                return
            if proxy.refusing:
                self.send_response(429)
                self.send_header("Retry-After", "1")
                self.end_headers()
                return
            headers = {"Content-Type": self.headers.get("Content-Type", "application/json")}
            with proxy.upstream.stream(
                self.command, self.path, content=body, headers=headers
            ) as reply:
                if self.command != "GET":
                    proxy.writes.append(self.path)
                    proxy.after_write()
                self.send_response(reply.status_code)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                if proxy.end_watches and "watch=true" in self.path:
                    return
                for block in reply.iter_bytes():
                    proxy.flowing.wait()
                    if proxy.disconnect:
                        return
                    if not (proxy.drop_events and "watch=true" in self.path):
                        self.wfile.write(block)

    do_GET = do_POST = do_PATCH = do_DELETE = _forward  # noqa: N815
