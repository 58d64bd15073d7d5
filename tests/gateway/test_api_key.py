"""What the gateway makes of a Secret while the API server misbehaves."""

import asyncio
import base64
from types import SimpleNamespace

import pytest

from arriero_gateway.cluster import api_key
from arriero_operator.kube.client import ApiError

SECRET = {"data": {"token": base64.b64encode(b"\xef\xbb\xbfsesame\r\n")}}


def key_after(*answers):
    """Its value, and whether it keeps up a model that is awake and one that is asleep."""

    async def read():
        for answer in answers:

            def get(*_, answer=answer):
                if isinstance(answer, Exception):
                    raise answer
                return answer

            kube.get = get
            value = await key.value()
        return value, await key.keeps_awake(True), await key.keeps_awake(False)

    kube = SimpleNamespace()
    key = api_key.ApiKey(kube, "team", {"name": "key"})
    return asyncio.run(read())


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([SECRET], (b"sesame", False, False)),
        ([SECRET, ApiError(None, "away")], (b"sesame", False, False)),
        ([SECRET, ApiError(403, "forbidden")], (None, True, True)),
        ([SECRET, None], (None, True, True)),
        ([RuntimeError("no credentials")], (None, True, False)),
    ],
)
def test_an_outage_changes_nothing_and_a_lost_key_keeps_its_model_up(
    answers, expected, monkeypatch
):
    monkeypatch.setattr(api_key, "_FRESH_SECONDS", -1)
    assert key_after(*answers) == expected
