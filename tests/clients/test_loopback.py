import socket
import sys
from urllib.parse import urlsplit
from urllib.request import getproxies

import pytest

from tests.clients import loopback


@pytest.mark.parametrize(
    "event", [("socket.connect", None, ("elsewhere", 443)), ("socket.getaddrinfo", "elsewhere")]
)
def test_another_host_is_refused_and_noted(event):
    """This raises only the audit event, so nothing is sent even if the guard is broken."""
    with pytest.raises(PermissionError):
        sys.audit(*event)
    assert loopback.attempts.pop() == "elsewhere"


def test_the_proxy_notes_a_request_and_hangs_up():
    with socket.create_connection(("127.0.0.1", urlsplit(getproxies()["https"]).port)) as proxy:
        proxy.sendall(b"GET / HTTP/1.1\r\n")
        assert proxy.recv(1) == b""
    assert loopback.attempts.pop() == "GET / HTTP/1.1"
