"""The shard API's calls and replies, in both packages."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.router import PACKAGES, Job, Router, Shard, ids_of
from tests.support.scripted import continuation, counting, noisy

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=PACKAGES)
def shard(request, server):
    with Shard(server.socket, request.param) as shard:
        yield shard
        shard.ClearCache()


def reason(shard, generations):
    return shard.pb.FinishReason.Name(generations[-1].generated_text.finish_reason)[14:]


def test_generated_modules_match_the_proto_files(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_protos.py", tmp_path], check=True)
    generated = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(generated) == 4
    for path in generated:
        assert path.read_text() == (ROOT / "runtime" / path.relative_to(tmp_path)).read_text()


def test_v2_is_a_wire_subset_of_v3():
    v2, v3 = (PACKAGES[name].DESCRIPTOR.message_types_by_name for name in ("v2", "v3"))
    for name, message in v2.items():
        for field in message.fields:
            twin = v3[name].fields_by_number[field.number]
            assert (field.type, field.is_repeated) == (twin.type, twin.is_repeated)


def test_reflection_lists_both_packages(server):
    with grpc.insecure_channel(server.grpc) as channel:
        services = set(ProtoReflectionDescriptorDatabase(channel).get_services())
    assert {f"generate.{name}.TextGenerationService" for name in PACKAGES} < services


def test_discovery_names_the_socket(server, shard):
    assert shard.ServiceDiscovery().urls == [server.socket]


def test_the_routers_loop_with_merges_and_hang_ups(server, shard):
    jobs = [Job(f"Job {n}", 3 + 2 * n, hang_up_after=2 if n % 3 == 1 else None) for n in range(12)]
    for job in Router(shard, max_batch_size=5).start().run(jobs):
        count = job.hang_up_after or job.max_new_tokens
        assert job.ids == continuation(counting, server.tokenizer.encode(job.text), count)
        assert job.reason == (None if job.hang_up_after else "LENGTH")
    server.wait_until_idle()


def test_a_batch_advances_only_in_its_own_calls(server, shard):
    first = shard.prefill(0, shard.request(0, "One", 10))
    assert first.batch.max_tokens == 11
    before = len(server.backend.steps)
    second = shard.prefill(1, shard.request(1, "Two", 10))
    server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2})
    assert server.backend.steps[before:] == [[1], [1], [1]]
    merged = shard.Decode(batches=[first.batch, second.batch])
    assert (merged.batch.id, merged.batch.request_ids, merged.batch.size) == (0, [0, 1], 2)
    assert merged.HasField("concat_ns")


def test_the_end_token_is_sent_counted_and_kept_out_of_the_text(server, shard):
    server.say(" a🦙")
    generations = shard.generate("Hello", 20)
    ending, last = generations[-1].generated_text, generations[-1].tokens
    assert (ending.text, ending.generated_tokens) == (" a🦙", len(generations))
    assert (last.texts, last.is_special, reason(shard, generations)) == (
        ["<|im_end|>"],
        [True],
        "EOS_TOKEN",
    )
    assert not ending.HasField("seed")
    assert not any(g.HasField("prefill_tokens") or g.top_tokens for g in generations)
    assert reason(shard, shard.generate("Hello", len(generations))) == "LENGTH"
    assert len(shard.generate("Hello", 20, ignore_eos=True)) == 20


def test_text_that_ends_in_mid_character_keeps_its_start(server, shard):
    server.say("ok🦙")
    assert shard.generate("Hello", 2)[-1].generated_text.text == "ok"


def test_a_stop_sequence_stays_in_the_text(server, shard):
    server.say(" one two three")
    generations = shard.generate("Hello", stop=["one two"])
    assert (generations[-1].generated_text.text, reason(shard, generations)) == (
        " one two",
        "STOP_SEQUENCE",
    )


def test_truncate_cuts_from_the_left(server, shard):
    server.say("!")
    shard.generate("a b c d", truncate=2)
    assert server.tokenizer.decode(server.prompts[0]) == " c d"


def test_prefill_logprobs_and_top_tokens(server, shard):
    server.backend.script = noisy(server.tokenizer.size)
    options = {"prefill_logprobs": True, "top_n_tokens": 5, "parameters": {"top_k": 3, "seed": 9}}
    first, second = shard.generate("a b c", 2, **options)
    assert first.prefill_tokens.texts == ["a", " b", " c"]
    assert [math.isnan(value) for value in first.prefill_tokens.logprobs] == [True, False, False]
    assert not second.HasField("prefill_tokens")
    [top] = second.top_tokens
    assert len(top.ids) == len(top.texts) == len(top.is_special) == 3
    assert sum(map(math.exp, top.logprobs)) == pytest.approx(1)
    assert second.generated_text.seed == 9


@pytest.mark.parametrize(
    "parameters",
    [
        {"do_sample": True},
        {"temperature": 1.5},
        {"top_k": 100},
        {"top_p": 0.9},
        {"typical_p": 0.5},
        {"watermark": True},
        {"repetition_penalty": 5},
        {"frequency_penalty": 2},
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_each_sampling_field_takes_effect_and_repeats_with_its_seed(server, shard, parameters):
    logits = noisy(server.tokenizer.size)([2]) / 10  # Flat, so that a small shift shows.
    server.backend.script = lambda _: logits
    chosen = ids_of(shard.generate("a", 12, parameters=parameters | {"seed": 4}))
    assert chosen != ids_of(shard.generate("a", 12, parameters={"seed": 4}))
    assert chosen == ids_of(shard.generate("a", 12, parameters=parameters | {"seed": 4}))


@pytest.mark.parametrize(
    ("kind", "grammar"),
    [("REGEX", r'\[[ ]?"(x|y)"\]'), ("JSON", json.dumps({"enum": [["x"], ["y"]]}))],
)
def test_grammars(shard, kind, grammar):
    parameters = {"grammar": grammar, "grammar_type": f"GRAMMAR_TYPE_{kind}"}
    generations = shard.generate("a", 30, parameters=parameters)
    assert re.fullmatch(r'\[ ?"[xy]"\]', generations[-1].generated_text.text)
    assert reason(shard, generations) == "EOS_TOKEN"


BAD_REQUESTS = [
    ({"text": ""}, "empty"),
    ({"text": " a" * 2000}, "2000 tokens"),
    ({"max_new_tokens": 0}, "max_new_tokens"),
    ({"parameters": {"temperature": math.nan}}, "temperature"),
    ({"parameters": {"grammar": "(", "grammar_type": "GRAMMAR_TYPE_REGEX"}}, "grammar"),
]


@pytest.mark.parametrize(
    ("options", "message"), [*BAD_REQUESTS, ({"request_id": 1}, "id of its own")]
)
def test_a_bad_prefill_fails_alone(server, shard, options, message):
    running = shard.prefill(0, shard.request(0, "Hello", 2))
    with pytest.raises(grpc.RpcError, match=message) as caught:
        shard.prefill(
            1, *(shard.request(**{"request_id": n, "text": "b"} | options) for n in (1, 2))
        )
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    shard.ClearCache(id=1)
    generations = [*running.generations, *shard.Decode(batches=[running.batch]).generations]
    assert ids_of(generations) == continuation(counting, server.tokenizer.encode("Hello"), 2)
    server.wait_until_idle()


@pytest.mark.parametrize(("options", "message"), BAD_REQUESTS)
def test_a_bad_request_does_not_fail_its_batch(server, shard, options, message, caplog):
    bad = shard.request(**{"request_id": 2, "text": "b"} | options)
    reply = shard.prefill(0, bad, shard.request(1, "Hello", 2))
    good, ended = sorted(reply.generations, key=lambda generation: generation.request_id)
    assert (ended.generated_text.text, reason(shard, [ended])) == ("", "STOP_SEQUENCE")
    assert (ended.request_id, reply.batch.request_ids) == (2, [1])
    assert message in caplog.text
    generations = [good, *shard.Decode(batches=[reply.batch]).generations]
    assert ids_of(generations) == continuation(counting, server.tokenizer.encode("Hello"), 2)


def test_calls_on_unknown_batches(shard):
    shard.ClearCache(id=7)
    assert not shard.FilterBatch(batch_id=7, request_ids=[1]).HasField("batch")
    for batches in ([], [{"id": 7}]):
        with pytest.raises(grpc.RpcError):
            shard.Decode(batches=batches)


def test_clearing_batch_zero_leaves_the_others(shard):
    batches = [shard.prefill(n, shard.request(n, "a")).batch for n in range(2)]
    shard.ClearCache(id=0)
    assert shard.Decode(batches=batches[1:]).batch.request_ids == [1]


def test_what_routers_send_unasked_is_accepted(server):
    image = {"chunks": [{"text": "Hello"}, {"image": {"data": b"x", "mimetype": "image/png"}}]}
    with Shard(server.socket) as shard:
        generations = shard.generate(
            "Hello![](x)", 2, input_chunks=image, adapter_id="gpt", blocks=[0]
        )
    assert ids_of(generations) == continuation(counting, server.tokenizer.encode("Hello"), 2)
