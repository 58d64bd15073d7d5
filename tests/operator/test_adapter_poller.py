"""The operator's list and its poller, against the runtime's own server."""

import asyncio
import itertools

from arriero.planning.adapters import STATES_PATH
from arriero_operator.api.spec import parse_spec
from arriero_operator.controller import adapter_poller
from arriero_operator.controller.adapter_status import Listed, Replica, first_revision, status_of
from arriero_operator.controller.stages import Target
from arriero_operator.render import adapters as rendering
from tests.api.conftest import serve  # noqa: F401 - a fixture
from tests.operator.specs import adapter, model
from tests.operator.test_render import OWNER
from tests.support.process import wait_until
from tests.support.scripted import ScriptedAdapter

KEY, COMMIT = ("team", "llm"), "c" * 40


def test_a_servers_report_on_the_list_becomes_the_status(serve, tmp_path, monkeypatch):  # noqa: F811
    spec = parse_spec(model(adapters=[adapter("sql"), adapter("large")]))
    ids = [rendering.entry_id(OWNER, each, "") for each in spec.model.adapters]
    entries = list(map(rendering.entry_of, spec.model.adapters, ids, [None, None]))
    [text] = rendering.render_config_map(OWNER, spec.model, entries, {}, (), None)["data"].values()
    (tmp_path / "list.json").write_text(text)
    sources = {
        "hf://org/sql": ScriptedAdapter("sql", 8, COMMIT),
        "hf://org/large": ScriptedAdapter("large", 4000),
    }
    server = serve(lora_file=tmp_path / "list.json", sources=sources)
    target = Target(str(server.http.base_url.join(STATES_PATH)), "uid", 0)
    poller = adapter_poller.AdapterPoller(itertools.count(step=60).__next__)
    poller.follow(KEY, [target], dict.fromkeys(ids))

    def settled():
        asyncio.run(poller.poll(lambda key: None))
        answer = poller.answers(KEY)[target]
        phases = [state and state.phase for state in answer.states.values()]
        return phases == ["Ready", "Failed"] and answer

    answer = wait_until(settled)
    ready, failed = (
        status_of(
            Listed(each, id_, "", None, first_revision(each, id_, [answer])),
            [Replica(answer, has_this_base=True, is_leaving=False)],
            None,
        )
        for each, id_ in zip(spec.model.adapters, ids, strict=True)
    )
    assert (ready.state, ready.rank, ready.revision) == ("Ready", 8, COMMIT)
    assert (failed.state, failed.revision) == ("Failed", None)
    assert "limits.maxTotalLoraRank" in failed.message

    monkeypatch.setattr(adapter_poller, "_MAX_BODY_BYTES", 10)
    asyncio.run(poller.poll(lambda key: None))
    assert poller.answers(KEY)[target] == adapter_poller.Answer(answer.states, is_silent=True)
