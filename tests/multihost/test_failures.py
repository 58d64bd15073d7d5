"""Whatever goes wrong, every request gets an error and every host ends."""

import shutil
import signal
import socket

import httpx2
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import TOKENS, make_tiny
from tests.support.oracle import Oracle
from tests.support.process import refusal
from tests.support.streams import events_of

LONG = {"prompt": "a", "max_tokens": 250, "n": 16, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model with one KV head, so that every group has more devices than KV heads."""
    folder = tmp_path_factory.mktemp("tiny")
    return make_tiny(folder, num_key_value_heads=1, attention_bias=True)


@pytest.mark.parametrize(
    ("backend", "flags", "fault", "message"),
    [
        ("jax", [], signal.SIGKILL, "Host 1 has ended"),
        ("torch", ["--num-shard=2"], signal.SIGSTOP, "Host 1 has been silent for 8 s"),
    ],
)
def test_two_devices_a_host_answer_rightly_until_a_follower_dies_or_hangs(
    backend, flags, fault, message, hosts, tiny
):
    two = {"JAX_NUM_CPU_DEVICES": 2}
    group = hosts(tiny, 2, f"--backend={backend}", "--host-timeout=8", *flags, env=two)
    http, oracle = group.serve(), Oracle(tiny)
    leader, follower = group.processes
    expected, lead = oracle.greedy(TOKENS[:30], 12)
    assert lead > 0.001
    body = {"prompt": TOKENS[:30], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    text = http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert text == oracle.tokenizer.decode(expected, skip_special_tokens=True)
    for process in group.processes:
        ports = psutil.Process(process.popen.pid).net_connections()
        assert {port.laddr.ip.removeprefix("::ffff:") for port in ports} <= {"127.0.0.1", "::1"}

    with http.stream("POST", "/v1/completions", json=LONG) as response:
        follower.popen.send_signal(fault)
        assert "error" in events_of(response.read())[-1]
    with pytest.raises(httpx2.HTTPError):  # 503, until it has ended.
        http.get("/health").raise_for_status()
    assert leader.wait() == 1
    assert f"error: {message}" in leader.log
    follower.popen.send_signal(signal.SIGCONT)
    assert follower.wait() != 0


def test_hosts_that_differ_are_told_how_and_strangers_change_nothing(hosts, tiny):
    group = hosts(tiny, 2)
    leader = group.start(0)
    leader.wait_for("Waiting for host 1")
    with socket.create_connection(("127.0.0.1", group.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
    miscounted = group.start(1, "--hosts=3")
    assert (miscounted.wait(), "Host 0 has --hosts 2" in miscounted.log) == (1, True)
    for process in (group.start(1, "--max-batch-size=2"), leader):
        assert process.wait() == 1
        assert "error: Host 1 has --max-batch-size 2, and host 0 has 4" in process.log


def test_two_fine_tunes_are_not_mixed(hosts, tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file({name: 2 * each for name, each in weights.items()}, other / "model.safetensors")
    group, stranger = hosts(tiny, 2), hosts(other, 2)
    leader = group.start(0)
    follower = stranger.start(1, f"--coordinator=127.0.0.1:{group.port}")
    for process in (leader, follower):
        assert (process.wait(), "has files with the fingerprint" in process.log) == (1, True)


def test_a_follower_ends_with_its_leader(hosts, tiny):
    group = hosts(tiny, 2)
    group.serve()
    leader, follower = group.processes
    leader.popen.kill()
    assert follower.wait() in (1, -signal.SIGABRT)  # JAX may notice first.


def test_a_host_gives_up_on_one_that_never_comes_or_goes_while_they_wait(hosts, tiny):
    for index in (0, 1):
        alone = hosts(tiny, 2, "--join-timeout=0.2").start(index)
        assert alone.wait() == 1
        assert f"error: Gave up after 0.2 s on host {1 - index}" in alone.log
    group = hosts(tiny, 3)
    leader, follower = group.start(0), group.start(1)
    leader.wait_for("Host 1 has joined")
    leader.popen.kill()
    assert (follower.wait(), "error: Host 0 has ended" in follower.log) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hosts=2", "needs --host-index and --coordinator"),
        ("--hosts=2 --host-index=2", "count hosts from 0"),
        ("--coordinator=127.0.0.1:1", "give --hosts too"),
        ("--hosts=2 --host-index=1 --coordinator=127.0.0.1", "must be HOST:PORT"),
        ("--hosts=2 --host-index=1 --coordinator=127.0.0.1:1 --backend=llamacpp", "cannot span"),
    ],
)
def test_wrong_options_are_refused_by_name(flags, message, tiny):
    assert message in refusal("serve", tiny, "--port=0", "--grpc-port=0", *flags.split())
