"""What the runtime and the gateway must both do with odd requests, on a `port` fixture."""

import gzip
import json
import zlib

import pytest

from tests.support.raw_http import HEALTH, SHORT, ask, connect, head, post, read_to_end, reply_on

LIMIT = 32 * 1024
CHUNKED = head("Transfer-Encoding: chunked")
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
CHUNKS = b"5;x=y\r\n%b\r\n%x\r\n%b\r\n0\r\n" % (SHORT[:5], len(SHORT) - 5, SHORT[5:])


class FrontDoor:
    @pytest.mark.parametrize(
        ("start", "filler"),
        [
            (head()[:-2], b"X-Many: 1\r\n"),
            (head()[:-2] + b"X-Long: ", b"a"),
            (b"POST /v1/completions?", b"a"),
            (CHUNKED + CHUNKS, b"X-Trailer: 1\r\n"),
            (CHUNKED + b"5;", b"a"),
        ],
        ids=["lines", "value", "url", "trailers", "extension"],
    )
    def test_what_never_ends_gets_431(self, port, start, filler):
        reply = ask(port, start + filler * (4 * LIMIT // len(filler)))
        assert reply.status == 431
        assert f"{LIMIT} bytes" in json.loads(reply.body)["error"]["message"]

    def test_the_limits_on_a_head_are_exact_for_each_request(self, port):
        padding = LIMIT - (len(post(SHORT, "X: ")) - len(SHORT))
        with connect(port) as client:
            for extra, status in ((0, 200), (0, 200), (1, 431)):
                client.sendall(post(SHORT, "X: " + "a" * (padding + extra)))
                assert reply_on(client).status == status
        for count, status in ((100, 200), (101, 431)):
            assert ask(port, post(SHORT, *(f"X{n}: 1" for n in range(count - 2)))).status == status

    def test_an_offer_to_upgrade_is_ignored(self, port):
        with connect(port) as client:
            chunked = head("Transfer-Encoding: chunked", *H2C) + CHUNKS + b"X-Sum: 1\r\n\r\n"
            for request in (post(SHORT, *H2C), chunked):
                client.sendall(request)
                assert json.loads(reply_on(client).body)["usage"]["completion_tokens"] == 2

    @pytest.mark.parametrize(
        "data", [b"PRI * HTTP/2.0\r\n\r\n", b"\x16\x03\x01\x02", CHUNKED + b"z\r\n"]
    )
    def test_another_protocol_gets_400_and_holds_no_connection(self, port, data):
        with connect(port, data) as client:
            assert b"400 Bad Request\r\ncontent-type: application/json" in read_to_end(client)

    def test_pipelined_requests_are_answered_in_order(self, port):
        last = post(SHORT, "Connection: close")
        with connect(port, post() + post(b"[]") + b"\r\n" + HEALTH + last) as client:
            statuses = [part[:3] for part in read_to_end(client).split(b"HTTP/1.1 ")[1:]]
        assert statuses == [b"200", b"400", b"200", b"200"]

    @pytest.mark.parametrize(
        ("encoding", "body", "status", "words"),
        [
            ("gzip", gzip.compress(SHORT), 200, b"choices"),
            ("GZIP", gzip.compress(SHORT[:9]) + gzip.compress(SHORT[9:]), 200, b"choices"),
            ("deflate", zlib.compress(SHORT), 200, b"choices"),
            ("deflate", zlib.compress(SHORT, wbits=-15), 200, b"choices"),
            ("gzip", gzip.compress(SHORT.ljust(2_000_000)), 200, b"choices"),
            ("gzip", gzip.compress(SHORT.ljust(2_000_001)), 413, b"2000000 bytes"),
            ("gzip", gzip.compress(SHORT)[:-4], 400, b"not encoded"),
            ("gzip", SHORT, 400, b"not encoded"),
            ("br", SHORT, 415, b"'br'"),
        ],
        ids=["gzip", "members", "zlib", "raw", "largest", "bomb", "cut", "plain", "brotli"],
    )
    def test_a_compressed_body(self, port, encoding, body, status, words):
        reply = ask(port, post(body, f"Content-Encoding: {encoding}"))
        assert (reply.status, words in reply.body) == (status, True)
        assert status != 415 or "gzip" in reply.headers["Accept-Encoding"]

    def test_a_body_of_too_many_values_is_not_parsed(self, port):
        reply = ask(port, post(SHORT[:-1] + b', "user": [' + b"[]," * 600_000 + b"[]]}"))
        assert (reply.status, b"48000000 bytes once parsed" in reply.body) == (413, True)
