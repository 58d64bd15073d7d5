"""A TCP proxy in front of a replica, which breaks requests as a dying pod or node would."""

import contextlib
import socket
import threading


class FaultProxy:
    def __init__(self, port, faults):
        """Each POST pops one of `faults`, if any: (kind, response bytes before the fault)."""
        self.posts = self.probes = 0
        self.frozen = False
        self._port, self._faults = port, faults
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        _end(self._listener)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    _end(client)
                    continue
                fault = {}
                for pump in (self._requests, self._replies):
                    threading.Thread(target=pump, args=(client, server, fault), daemon=True).start()

    def _requests(self, client, server, fault):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 16):
                self.probes += data.startswith(b"GET /health")
                if data.startswith(b"POST"):
                    self.posts += 1
                    fault["kind"], fault["left"] = self._faults.pop(0) if self._faults else NONE
                server.sendall(data)
        _end(client, server)

    def _replies(self, client, server, fault):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 16):
                if self.frozen:
                    return
                left = fault.get("left", NONE[1])
                fault["left"] = left - len(data)
                client.sendall(data[:left])
                if len(data) > left:
                    if fault["kind"] == "silence":
                        return
                    break
        _end(client, server)


NONE = ("none", 1 << 60)


def _end(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
