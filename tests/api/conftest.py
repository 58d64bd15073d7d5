import contextlib

import pytest

from tests.support.scripted import ScriptedServer


@pytest.fixture
def serve(smollm):
    """Starts a scripted server with the given options, until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(ScriptedServer(smollm, *args, **options))


@pytest.fixture(scope="module")
def shared_server(smollm):
    with ScriptedServer(smollm) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A scripted server with default options."""
    script = shared_server.backend.script
    yield shared_server
    shared_server.wait_until_idle()
    shared_server.backend.script = script
    shared_server.prompts.clear()
