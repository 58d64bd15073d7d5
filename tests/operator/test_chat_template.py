"""model.chatTemplate: the mount, the check, and what the status says when it is missing."""

from pathlib import Path

import pytest

from arriero.cli.template_file import read_template
from arriero.errors import OptionError
from arriero.planning.reports import encode_error
from arriero_operator.controller.diagnosis import pod_failure
from arriero_operator.render.group import render_group
from arriero_operator.render.pod import render_pod
from tests.operator.specs import templated
from tests.operator.test_check import _logging_stays, job_for, refusal  # noqa: F401
from tests.operator.test_render import OWNER
from tests.operator.world import CONFIG, World, request_of
from tests.support.nodes import cpu, tpu
from tests.support.plans import serve_options_of

PATH = Path("/mnt/configmaps/templates/chat.jinja")


def mounted_keys(pod):
    """The ConfigMap and key behind each of the runtime's files."""
    maps = {each["name"]: each["configMap"] for each in pod["volumes"] if "configMap" in each}
    return {
        Path(mount["mountPath"], item["path"]): (maps[mount["name"]]["name"], item["key"])
        for mount in pod["containers"][0]["volumeMounts"]
        if mount["name"] in maps
        for item in maps[mount["name"]]["items"]
    }


def test_pods_groups_and_the_check_have_the_file_that_the_flag_names():
    pool = World(tpu("v5e", 4)).place(**templated()).placement.pool
    template = render_pod("llm", request_of(**templated()), pool, CONFIG)
    assert serve_options_of(template["spec"]).chat_template == PATH
    group, job = render_group(OWNER, "llm-0", template, pool, []), job_for(cpu(), **templated())
    for each in (template, group["spec"]["template"], job["spec"]["template"]):
        assert mounted_keys(each["spec"]) == {PATH: ("templates", "chat.jinja")}


def test_the_check_needs_our_file_but_not_one_that_args_name(tmp_path):
    elsewhere = {"args": ["--chat-template-file", "/mnt/model/chat.jinja"]}
    assert refusal(tmp_path, job_for(cpu(), **templated(), **elsewhere)) is None
    assert "does not exist" in refusal(tmp_path, job_for(cpu(), **templated()))


def test_the_status_names_the_config_map_and_the_key():
    with pytest.raises(OptionError) as caught:
        read_template(PATH)
    ended = {"terminated": {"exitCode": 1, "message": encode_error(caught.value)}}
    pod = {"status": {"containerStatuses": [{"name": "runtime", "state": ended}]}}
    assert pod_failure(pod).message.startswith(
        'model.chatTemplate names the key "chat.jinja" of the ConfigMap "templates", which does not'
    )
