"""How hosts find each other: each follower connects to the leader and sends its index."""

import contextlib
import ipaddress
import json
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from arriero import __version__
from arriero.backends.group.link import Kind, Link, encode
from arriero.errors import GroupError, OptionError, Setting

log = logging.getLogger(__name__)

_HELLO_SECONDS = 5
_HELLO_BYTES = 1024
_RETRY_SECONDS = 0.5
_REMINDER_SECONDS = 30


@dataclass(frozen=True)
class Membership:
    hosts: int
    index: int
    coordinator: tuple[str, int]
    join_seconds: float = 600.0
    silence_seconds: float = 20.0

    @property
    def where(self) -> str:
        host, port = self.coordinator
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(membership: Membership) -> socket.socket:
    """Binds every address, as the leader's name may not resolve yet. Loopback stays loopback."""
    host, port = membership.coordinator
    local = host.lower() == "localhost"
    with contextlib.suppress(ValueError):
        local = ipaddress.ip_address(host).is_loopback
    both = not local and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host * local, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise OptionError(
            f"Cannot listen on port {port} ({error.strerror}); change ", Setting("coordinator"), "."
        ) from error


def accept_followers(
    listener: socket.socket, membership: Membership, joined: Callable[[int, Link], None]
) -> None:
    """Returns when every follower has joined. Any other connection is refused."""
    missing, deadline = set(range(1, membership.hosts)), _JoinDeadline(membership)
    listener.settimeout(_RETRY_SECONDS)
    with listener:
        while missing:
            deadline.check(f"host {', '.join(map(str, sorted(missing)))}")
            try:
                connection, _ = listener.accept()
                link = Link(connection, _HELLO_SECONDS)
            except OSError:
                continue
            try:
                hello = json.loads(link.receive(_HELLO_BYTES)[1])
                version, hosts, index = hello["version"], hello["hosts"], int(hello["index"])
            except (ConnectionError, ValueError, LookupError, TypeError, ArithmeticError):
                link.close()
                continue
            if version != __version__:
                refusal = f"Host 0 runs Arriero {__version__}; install that on every host."
            elif hosts != membership.hosts:
                flag = Setting("hosts", str(membership.hosts)).as_flag()
                refusal = f"Host 0 has {flag}; give that to every host."
            elif index not in missing:
                flag = Setting("host_index").as_flag()
                refusal = f"Host {index} has joined already; give each host its own {flag}."
            else:
                missing.remove(index)
                link.send(Kind.DATA)
                joined(index, link)
                continue
            log.warning("Turned away %s: %s", link.peer_address, refusal)
            link.send(Kind.FAILED, refusal.encode())
            link.close()


def connect(membership: Membership) -> Link:
    """Connects to the leader, with retries, as hosts start in any order."""
    hello = {"version": __version__, "hosts": membership.hosts, "index": membership.index}
    deadline = _JoinDeadline(membership)
    while True:
        link = None
        try:
            connection = socket.create_connection(membership.coordinator, _HELLO_SECONDS)
            link = Link(connection, max(1, round(deadline.left)))  # The leader may be importing.
            link.send(Kind.DATA, encode(hello))
            kind, answer = link.receive(_HELLO_BYTES)
        except (OSError, UnicodeError) as error:
            if link:
                link.close()
            deadline.check(f"host 0 ({getattr(error, 'strerror', None) or error})")
            time.sleep(_RETRY_SECONDS)
            continue
        if kind is Kind.FAILED:
            raise OptionError(answer.decode(errors="replace"))
        return link


class _JoinDeadline:
    """Raises when the join timeout has passed, and until then logs who is missing."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._remind_at = time.monotonic()
        self._deadline = self._remind_at + membership.join_seconds

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self, whom: str) -> None:
        where, limit = self._membership.where, self._membership.join_seconds
        if self.left < 0:
            raise GroupError(
                f"Gave up after {limit:g} s on {whom} at {where}; see its log, give every host "
                "the same ",
                Setting("coordinator"),
                ", or raise ",
                Setting("join_timeout"),
                ".",
            )
        if time.monotonic() >= self._remind_at:
            log.info("Waiting for %s at %s", whom, where)
            self._remind_at = time.monotonic() + _REMINDER_SECONDS
