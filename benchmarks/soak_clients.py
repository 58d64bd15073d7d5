"""The soak's troublesome clients. Each runs once, and returns how its requests ended."""

import asyncio
import contextlib
import gzip
import json
import random
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

import grpc

from arriero.api.shard.proto import generate_v3_pb2 as pb
from arriero.client.workloads import story
from arriero.net.connection import Deadlines

CLOSED, LEFT = "closed", "left"  # The server closed the connection; the client timed out.

ANSWER_SECONDS = 120  # A request for a few tokens that takes longer has failed.

_CHAT = "/v1/chat/completions"
_REFUSAL_SECONDS = 40  # How long a client waits to be refused.
_ESTABLISHED = 1  # A TCP state.


@dataclass(frozen=True)
class Target:
    port: int
    grpc_port: int
    context_tokens: int
    chance: random.Random


@dataclass(frozen=True)
class Kind:
    act: Callable[[Target], Awaitable[list[str]]]
    right: set[str]
    """The outcomes that count as correct."""
    pause_seconds: float


def _head(*headers: str) -> bytes:
    return "\r\n".join([f"POST {_CHAT} HTTP/1.1", "Host: soak", *headers, "", ""]).encode()


def _post(body: bytes, *headers: str) -> bytes:
    return _head(f"Content-Length: {len(body)}", *headers) + body


def _chat(content: str = "Hello", **fields: object) -> bytes:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields
    return json.dumps(body).encode()


@contextlib.contextmanager
def _socket() -> Iterator[socket.socket]:
    with socket.socket() as client:
        client.setblocking(False)
        yield client


async def _send(
    target: Target, *pieces: bytes, gap_seconds: float = 0, timeout: float = _REFUSAL_SECONDS
) -> str:
    """Returns the reply's status. It reads while it sends, as a refusal may come early."""
    loop = asyncio.get_running_loop()

    async def write(client: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                await loop.sock_sendall(client, piece)
                await asyncio.sleep(gap_seconds)

    with _socket() as client:
        await loop.sock_connect(client, ("127.0.0.1", target.port))
        writer = asyncio.create_task(write(client))
        try:
            async with asyncio.timeout(timeout):
                return (await loop.sock_recv(client, 12))[9:].decode() or CLOSED
        except TimeoutError:
            return LEFT
        except ConnectionError:
            return CLOSED
        finally:
            writer.cancel()
            await asyncio.wait([writer])


async def _ask(target: Target, request: bytes) -> str:
    return await _send(target, request, timeout=ANSWER_SECONDS)


async def _many(count: int, one: Callable[[], Awaitable[str]]) -> list[str]:
    return await asyncio.gather(*(one() for _ in range(count)))


async def endless_heads(target: Target) -> list[str]:
    starts_and_fillers = (
        (_head()[:-2], b"X-Many: 1\r\n"),
        (_head()[:-2] + b"X-Long: ", b"a"),
        (b"POST /?", b"a"),
        (_head("Transfer-Encoding: chunked") + b"0\r\n", b"X-Trailer: 1\r\n"),
    )
    return [
        await _send(target, start, *[filler * (65_536 // len(filler))] * 1000)
        for start, filler in starts_and_fillers
    ]


async def silent_sockets(target: Target) -> list[str]:
    return await _many(1300, lambda: _send(target))  # More than the connection limit.


async def dribbled_heads(target: Target) -> list[str]:
    return await _many(16, lambda: _send(target, b"POST /", *[b"a"] * 60, gap_seconds=1))


async def slow_uploads(target: Target) -> list[str]:
    request = _post(b" " * 1_900_000)[:-1]
    return await _many(32, lambda: _send(target, request, timeout=10))


async def large_chats(target: Target) -> list[str]:
    text = target.chance.choice(["word " * 380_000, "😀" + "word " * 380_000, " " * 1_900_000])
    request = _post(_chat(text))
    return await _many(64, lambda: _send(target, request))


async def many_values(target: Target) -> list[str]:
    request = _post(_chat(metadata=[{}] * target.chance.choice([30_000, 450_000])))
    return await _many(8, lambda: _send(target, request))


async def unread_streams(target: Target) -> list[str]:
    loop = asyncio.get_running_loop()
    fields = {"max_tokens": 4000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}

    async def one() -> str:
        with _socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await loop.sock_connect(client, ("127.0.0.1", target.port))
            await loop.sock_sendall(client, _post(_chat("Go on", stream=True, **fields)))
            if (status := (await loop.sock_recv(client, 12))[9:].decode()) != "200":
                return status or CLOSED
            for _ in range(int(6 * Deadlines.write_seconds)):  # It must fill the buffers first.
                await asyncio.sleep(1)
                if client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _ESTABLISHED:
                    return CLOSED
            return LEFT

    return await _many(8, one)


async def burst(target: Target) -> list[str]:
    request = _post(_chat(max_tokens=1))
    return await _many(1000, lambda: _ask(target, request))


async def h2c(target: Target) -> list[str]:
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
    return [await _ask(target, _post(_chat(), *offer))]


async def gzipped(target: Target) -> list[str]:
    return [await _ask(target, _post(gzip.compress(_chat()), "Content-Encoding: gzip"))]


async def gzip_bombs(target: Target) -> list[str]:
    request = _post(gzip.compress(b" " * 1_000_000) * 1000, "Content-Encoding: gzip")
    return await _many(8, lambda: _send(target, request))


async def choices_of_a_long_prompt(target: Target) -> list[str]:
    text = story(target.chance, target.context_tokens * 3 // 4)
    return [await _ask(target, _post(_chat(text, n=256)))]


async def many_choices(target: Target) -> list[str]:
    return [await _ask(target, _post(_chat(n=128, max_tokens=16, ignore_eos=True)))]


async def optional_properties(target: Target) -> list[str]:
    schema = {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(501)}}
    form = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
    return [await _ask(target, _post(_chat(response_format=form, max_tokens=8)))]


async def tools(target: Target) -> list[str]:
    """Offers tools twice: once forcing a call, and once forcing an answer of only spaces."""
    weather = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
    offered = [{"type": "function", "function": weather}]
    spaces = {"type": "regex", "value": " {60000}"}
    bodies = (
        _chat(tools=offered, tool_choice="required", max_tokens=16),
        _chat(tools=offered, response_format=spaces, max_tokens=16),
    )
    return [await _ask(target, _post(body)) for body in bodies]


async def paused_sequence(target: Target) -> list[str]:
    """A shard client that asks for nearly a whole context, and never calls Decode."""
    limit = pb.StoppingCriteriaParameters(max_new_tokens=target.context_tokens - 16)
    request = pb.Request(id=1, inputs="Hello", stopping_parameters=limit)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{target.grpc_port}") as channel:

        async def call(rpc: str, message: bytes) -> None:
            path = f"/generate.v3.TextGenerationService/{rpc}"
            await channel.unary_unary(path, bytes, bytes)(message)

        try:
            batch = pb.Batch(id=1, requests=[request], size=1)
            await call("Prefill", pb.PrefillRequest(batch=batch).SerializeToString())
            await asyncio.sleep(_REFUSAL_SECONDS / 2)
            return ["paused"]
        except grpc.aio.AioRpcError as error:
            return [error.code().name]
        finally:
            with contextlib.suppress(grpc.aio.AioRpcError):  # Then KV stays held, which fails too.
                await call("ClearCache", b"")


# At its connection limit, the server may close a client that is still sending, to admit another.
KINDS = (
    Kind(endless_heads, {"431", CLOSED}, 2),
    Kind(silent_sockets, {CLOSED}, 20),
    Kind(dribbled_heads, {"408", CLOSED}, 2),
    Kind(slow_uploads, {"429", CLOSED, LEFT}, 10),
    Kind(large_chats, {"400", "429", CLOSED}, 15),
    Kind(many_values, {"200", "413", "429", CLOSED}, 15),
    Kind(unread_streams, {"429", CLOSED}, 2),
    Kind(burst, {"200", "429"}, 40),
    Kind(h2c, {"200", "429"}, 5),
    Kind(gzipped, {"200", "429"}, 5),
    Kind(gzip_bombs, {"413", "429", CLOSED}, 10),
    # On a small machine these take longer than their clients wait.
    Kind(choices_of_a_long_prompt, {"200", "429", LEFT}, 30),
    Kind(many_choices, {"200", "429", LEFT}, 30),
    Kind(optional_properties, {"200", "429"}, 10),
    Kind(tools, {"200", "429"}, 10),
    Kind(paused_sequence, {"paused", "RESOURCE_EXHAUSTED"}, 2),
)
