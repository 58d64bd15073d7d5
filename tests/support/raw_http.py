"""HTTP on bare sockets, for what no client library would send."""

import contextlib
import http.client
import json
import socket
from dataclasses import dataclass

COMPLETIONS = "/v1/completions"
SHORT = json.dumps({"prompt": "Hello", "max_tokens": 2}).encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
PATIENCE_SECONDS = 15  # Only ends a hang, and is below every default deadline.


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def head(*headers, path=COMPLETIONS):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: x", *headers, "", ""]).encode()


def post(body=SHORT, *headers, path=COMPLETIONS):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(f"Content-Length: {len(body)}", *headers, path=path) + body


def connect(port, data=b"", window=None):
    """`window` is the kernel's receive buffer, in bytes."""
    client = socket.socket()
    client.settimeout(PATIENCE_SECONDS)
    if window:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    client.connect(("127.0.0.1", port))
    client.sendall(data)
    return client


def reply_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return Reply(response.status, response.headers, response.read())


def ask(port, data):
    with connect(port, data) as client:
        return reply_on(client)


def read_to_end(client):
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            data += piece
    return bytes(data)


def is_open(client):
    """By the kernel's state, so that it reads nothing."""
    established = 1
    return client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == established
