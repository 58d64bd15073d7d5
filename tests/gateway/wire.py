"""A TCP proxy in front of a replica, which breaks requests as a dying pod or node would."""

import contextlib
import socket
import threading


class Wire:
    def __init__(self, port, faults):
        """Each POST takes the first of `faults`, if any: a kind, and the reply's bytes until it."""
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
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    _end(near)
                    continue
                fault = {}
                for pump in (self._requests, self._replies):
                    threading.Thread(target=pump, args=(near, far, fault), daemon=True).start()

    def _requests(self, near, far, fault):
        with contextlib.suppress(OSError):
            while data := near.recv(1 << 16):
                self.probes += data.startswith(b"GET /health")
                if data.startswith(b"POST"):
                    self.posts += 1
                    fault["kind"], fault["left"] = self._faults.pop(0) if self._faults else NONE
                far.sendall(data)
        _end(near, far)

    def _replies(self, near, far, fault):
        with contextlib.suppress(OSError):
            while data := far.recv(1 << 16):
                if self.frozen:
                    return
                left = fault.get("left", NONE[1])
                fault["left"] = left - len(data)
                near.sendall(data[:left])
                if len(data) > left:
                    if fault["kind"] == "silence":
                        return
                    break
        _end(near, far)


NONE = ("none", 1 << 60)


def _end(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
