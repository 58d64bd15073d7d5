"""/ and /docs in a browser that can reach nothing but this server."""

from html.parser import HTMLParser

from tests.support.process import wait_until
from tests.support.scripted import Gate

BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


class Page(HTMLParser):
    def __init__(self, reply):
        super().__init__()
        self.text, self.tags, self.links, self.ids = "", set(), set(), set()
        assert reply.headers["content-type"].startswith("text/html")
        self.feed(reply.text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name in ("href", "src")}
        self.ids |= {value for name, value in attributes if name == "id"}

    def handle_data(self, data):
        self.text += data


def test_the_pages_need_no_key_no_script_and_no_other_host(serve):
    server = serve(api_key="sesame")
    server.model.name = "<script>"
    for path in ("/", "/docs"):
        page = Page(server.http.get(path, headers=BROWSER))
        assert "script" not in page.tags
        assert "x-api-key" in page.text
        assert "sesame" not in page.text
        anchors = {link for link in page.links if link.startswith("#")}
        assert {anchor[1:] for anchor in anchors} <= page.ids
        assert page.links - anchors == {"./", "docs", "openapi.json", "metrics", "data:,"}


def test_the_reference_has_every_route_and_field(server):
    text, document = Page(server.http.get("/docs")).text, server.http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            assert f"{method.upper()} {path} " in text
            if body := operation.get("requestBody"):
                fields = body["content"]["application/json"]["schema"].get("properties", ())
                assert all(f"\n{field}" in text for field in fields)
    assert "at least -2, at most 2" in text


def test_the_root_keeps_the_health_status_for_every_client(serve):
    gate = Gate()
    server = serve(gate)
    plain, page = server.http.get("/"), server.http.get("/", headers=BROWSER)
    assert (plain.status_code, plain.content, page.status_code) == (200, b"", 200)
    assert "scripted" in Page(page).text
    assert "Ready" in Page(page).text

    with server.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True}):
        server.begin_drain()
        wait_until(lambda: server.http.get("/").status_code == 503)
        assert server.http.get("/").json()["error_type"] == "healthcheck"
        page = server.http.get("/", headers=BROWSER)
        assert (page.status_code, "shutting down" in Page(page).text) == (503, True)
