import contextlib
import re

import httpx2
import pytest

from tests.gateway.fault_proxy import FaultProxy
from tests.support.process import BIN, Process, wait_until
from tests.support.scripted import ScriptedServer, noisy


class Fleet:
    """`arriero-gateway` over scripted replicas, each behind a proxy that injects faults."""

    def __init__(self, stack, folder, count, *flags, **options):
        self.faults = []
        self.servers = [
            stack.enter_context(ScriptedServer(folder, **options)) for _ in range(count)
        ]
        self.proxies = [FaultProxy(server.port, self.faults) for server in self.servers]
        for proxy in self.proxies:
            stack.callback(proxy.close)
        self.script(noisy(self.servers[0].tokenizer.size))
        upstreams = (f"--upstream={proxy.url}" for proxy in self.proxies)
        self.process = Process(BIN / "arriero-gateway", "--port=0", *upstreams, *flags)
        stack.enter_context(self.process)
        self.url = self.process.wait_for(r"is on (http://[\d.:]+)")[1]
        self.port = int(self.url.rpartition(":")[2])
        self.http = stack.enter_context(httpx2.Client(base_url=self.url, timeout=60))

    def script(self, script):
        for server in self.servers:
            server.backend.script = script

    def metric(self, name):
        series = rf'^arriero_gateway_{name}{{model="upstream"}} (\S+)$'
        return float(re.search(series, self.http.get("/metrics").text, re.M)[1])

    def busy_server(self):
        return wait_until(lambda: next((s for s in self.servers if s.engine.in_flight), None))


@pytest.fixture
def start(smollm):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: Fleet(stack, smollm, *args, **options)


@pytest.fixture(scope="module")
def shared_fleet(smollm):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, smollm, 3, "--hold-seconds=60")


@pytest.fixture
def fleet(shared_fleet):
    script = shared_fleet.servers[0].backend.script
    wait_until(lambda: shared_fleet.metric("replicas") == 3)
    yield shared_fleet
    for server in shared_fleet.servers:
        server.wait_until_idle()
    shared_fleet.script(script)
    assert not shared_fleet.faults
    assert "Traceback" not in shared_fleet.process.log
