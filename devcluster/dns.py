"""A minimal cluster DNS for multi-host groups: POD.SERVICE.NAMESPACE.svc.cluster.local."""

import json
import socketserver
import struct
import threading
from ipaddress import IPv4Address

from devcluster.common import DOMAIN, NODE_ADDRESS, run

_HEADER = struct.Struct("!6H")
_ANSWER = struct.Struct("!3HIH4s")
_A, _INTERNET = 1, 1
_AUTHORITATIVE_REPLY, _NO_SUCH_NAME = 0x8580, 3
_NAME_IN_QUESTION = 0xC000 | _HEADER.size


def serve() -> None:
    server = socketserver.ThreadingUDPServer((NODE_ADDRESS, 53), _Query)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()


class _Query(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        query, sender = self.request
        labels, at = [], _HEADER.size
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].decode().lower())
            at += 1 + size
        found = _addresses(*labels[:3]) if ".".join(labels[3:]) == f"svc.{DOMAIN}" else []
        flags = _AUTHORITATIVE_REPLY | (0 if found else _NO_SUCH_NAME)
        if int.from_bytes(query[at + 1 : at + 3]) != _A:
            found = []
        reply = _HEADER.pack(int.from_bytes(query[:2]), flags, 1, len(found), 0, 0)
        reply += query[_HEADER.size : at + 5]
        for address in found:
            reply += _ANSWER.pack(_NAME_IN_QUESTION, _A, _INTERNET, 0, 4, address.packed)
        sender.sendto(reply, self.client_address)


def _addresses(pod: str, service: str, namespace: str) -> list[IPv4Address]:
    """The pod's addresses. As in CoreDNS, only ready endpoints count."""
    where = f"--namespace={namespace}", f"--selector=kubernetes.io/service-name={service}"
    slices = json.loads(run("kubectl", "get", "endpointslices", *where, "-ojson"))["items"]
    return [
        IPv4Address(endpoint["addresses"][0])
        for each in slices
        for endpoint in each.get("endpoints") or ()
        if endpoint.get("hostname") == pod and endpoint["conditions"]["ready"]
    ]
