"""One host's membership of a group. Host 0 is the leader, and has a TCP link to each follower.

Steps go over these links and not over a collective, so an idle group needs no timeout, and a
host that is blocked in a collective still learns that another has gone.
"""

import json
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from arriero.backends.group import rendezvous
from arriero.backends.group.link import Kind, Link, encode
from arriero.errors import GroupError, OptionError, Setting

log = logging.getLogger(__name__)

_LOADING_SILENCE_SECONDS = 120  # Loading a large library holds the GIL, which stops the heartbeat.
_EXIT_SECONDS = 1
_MAX_REASON = 1000
_JOIN_TIMEOUT = Setting("join_timeout")


class Group:
    def __init__(self, membership: rendezvous.Membership) -> None:
        self.hosts, self.index = membership.hosts, membership.index
        self.leads = not membership.index
        self.ready = threading.Event()
        self.leaving = False
        """A follower has asked the leader to drain."""
        self.ended = threading.Event()
        self.failure: str | None = None
        """Why the group ended. None after a clean stop by the leader."""
        self._membership = membership
        self._listener = rendezvous.listen(membership) if self.leads else None
        self._links: dict[int, Link] = {}
        self._inboxes: dict[int, queue.SimpleQueue[bytes]] = {}
        self._ending = threading.Lock()

    @property
    def own_address(self) -> str:
        """The address at which the other hosts reach this one."""
        return next(iter(self._links.values())).own_address

    @property
    def leader_address(self) -> str:
        return self.own_address if self.leads else self._links[0].peer_address

    def join(self, settings: Mapping[str, Any]) -> None:
        """Waits for all hosts to connect, and checks that they have the same `settings`."""
        if self._listener:
            rendezvous.accept_followers(self._listener, self._membership, self._add_link)
        else:
            self._add_link(0, rendezvous.connect(self._membership))
        self.agree(settings)
        log.info("This is host %d of %d", self.index, self.hosts)

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Raises on the leader if a host's `settings` differ, which would give wrong results."""

        def check(each: list[Any]) -> None:
            for index, theirs in enumerate(each):
                for name, ours in each[0].items():
                    if theirs.get(name) != ours:
                        raise OptionError(
                            f"Host {index} has {name} {theirs.get(name)}, and host 0 has {ours}; "
                            "make them the same."
                        )

        self._exchange(dict(settings), check)

    def least(self, value: int) -> int:
        """Returns the minimum of `value` over all hosts."""
        return int(self._exchange(value, min))

    def loaded(self) -> None:
        """Waits until all hosts have loaded, then times the warm-up, which has no watchdog yet."""
        self._exchange(None, len)
        limit = self._membership.join_seconds

        def watch() -> None:
            if not self.ready.wait(limit):
                self.end(
                    f"The first steps took over {limit:g} s; check the network between the "
                    f"devices, or raise {_JOIN_TIMEOUT.as_flag()}."
                )

        threading.Thread(target=watch, daemon=True).start()

    def framework_address(self) -> tuple[str, int]:
        """Returns the leader's address and a free port on it, for the framework's rendezvous."""
        port = None
        if self.leads:
            family = socket.AF_INET6 if ":" in self.own_address else socket.AF_INET
            with socket.create_server((self.own_address, 0), family=family) as probe:
                port = probe.getsockname()[1]
        return self.leader_address, int(self._exchange(port, lambda each: each[0]))

    def send(self, message: bytes) -> None:
        """Sends a message from the leader to every follower."""
        self._send_all(Kind.DATA, message)

    def messages(self) -> Iterator[bytes]:
        """Yields the leader's messages for ever: the process exits when the group ends."""
        return iter(self._inboxes[0].get, None)

    def announce_ready(self) -> None:
        self._send_all(Kind.READY)
        self._become_ready()

    def ask_to_stop(self) -> None:
        self._send_all(Kind.LEAVING)

    def end(self, failure: str | None = None) -> None:
        """Ends the group and tells the other hosts why. Only the first call has an effect."""
        with self._ending:
            if self.ended.is_set():
                return
            self.failure = failure
            # Sent on threads, because a send to a frozen host blocks once its buffer is full.
            last = (Kind.FAILED, failure[:_MAX_REASON].encode()) if failure else (Kind.STOPPED,)
            links = list(self._links.values())
            senders = [threading.Thread(target=link.send, args=last, daemon=True) for link in links]
            for sender in senders:
                sender.start()
            deadline = time.monotonic() + _EXIT_SECONDS
            for sender in senders:
                sender.join(max(0, deadline - time.monotonic()))
            self.ended.set()

    def wait_for_followers(self) -> None:
        """Lets the followers exit first, as JAX aborts them silently if the leader is gone."""
        deadline = time.monotonic() + _EXIT_SECONDS
        for link in list(self._links.values()) if self.leads else ():
            link.ended.wait(max(0, deadline - time.monotonic()))

    def _add_link(self, index: int, link: Link) -> None:
        link.timeout = max(_LOADING_SILENCE_SECONDS, self._membership.silence_seconds)
        self._links[index], self._inboxes[index] = link, queue.SimpleQueue()
        if self.leads:
            log.info("Host %d has joined, from %s", index, link.peer_address)
        link.start(partial(self._on_message, index), lambda what: self.end(f"Host {index} {what}."))

    def _on_message(self, index: int, kind: Kind, payload: bytes) -> None:
        if kind is Kind.DATA:
            self._inboxes[index].put(payload)
        elif kind is Kind.READY:
            self._become_ready()
        elif kind is Kind.LEAVING:
            self.leaving = True
        elif kind is Kind.STOPPED:
            self.end(f"Host {index} was stopped." if self.leads else None)
        elif kind is Kind.FAILED:
            reason = payload[:_MAX_REASON].decode(errors="replace")
            self.end(reason if reason.startswith("Host ") else f"Host {index} failed: {reason}")

    def _become_ready(self) -> None:
        self.ready.set()
        for link in self._links.values():
            link.timeout = self._membership.silence_seconds

    def _send_all(self, kind: Kind, payload: bytes = b"") -> None:
        for link in list(self._links.values()):
            link.send(kind, payload)

    def _exchange(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """An all-reduce: the leader combines all hosts' values, and sends each the result."""
        if not self.leads:
            self._send_all(Kind.DATA, encode(value))
            return self._receive_from(0)
        own = json.loads(encode(value))
        result = combine([own, *map(self._receive_from, range(1, self.hosts))])
        self.send(encode(result))
        return result

    def _receive_from(self, index: int) -> Any:
        limit = self._membership.join_seconds
        try:
            return json.loads(self._inboxes[index].get(timeout=limit))
        except queue.Empty:
            who = f"Host {index}" if self.leads else "Another host"
            raise GroupError(
                f"{who} is over {limit:g} s behind in loading; see its log, or raise ",
                _JOIN_TIMEOUT,
                ".",
            ) from None
