"""`text-generation-server`, called as TGI's launcher calls it."""

import json

import grpc
import pytest

from tests.support.collector import TraceCollector
from tests.support.hub_stub import HubStub
from tests.support.process import BIN, Process, arriero, refusal, wait_until
from tests.support.router import Job, Router, Shard

PROGRAM = BIN / "text-generation-server"
ALWAYS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": 1,
    "HF_HUB_ENABLE_HF_TRANSFER": 1,
    "ATTENTION": "flashinfer",
    "PREFIX_CACHING": "true",
    "RANK": 0,
    "WORLD_SIZE": 1,
    "MASTER_ADDR": "localhost",
    "MASTER_PORT": 29500,
    "CUDA_MEMORY_FRACTION": 1,
    "CUDA_GRAPHS": "1,2,4,8,16,32",
}
COMMON = ["--logger-level", "INFO", "--json-output", "--revision", "main", "--trust-remote-code"]


def relayed(log):
    """The log messages that TGI's launcher would relay. A line in another format fails."""
    records = [json.loads(line) for line in log.splitlines()]
    assert {r["record"]["level"]["name"] for r in records} <= {"INFO", "WARNING"}
    return [record["text"] for record in records]


def test_the_launchers_whole_sequence(smollm, tmp_path):
    socket = tmp_path / "tgi-0"
    env = ALWAYS | {"HUGGINGFACE_HUB_CACHE": tmp_path / "data", "MAX_TOTAL_TOKENS": 300}
    with HubStub({"org/model": smollm}) as hub:
        env["HF_ENDPOINT"] = hub.url
        download = ["download-weights", "org/model", "--extension", ".safetensors", "--merge-lora"]
        result = arriero(*download, *COMMON, program=PROGRAM, env=env)
        assert result.returncode == 0, result.stderr
        assert "in place" in relayed(result.stdout)[-1]

    # The Hub is gone now, so this also shows that the download was complete.
    env |= {"MAX_BATCH_SIZE": 3, "WATERMARK_GAMMA": 0.25, "ARRIERO_MAX_NEW_TOKENS": 6}
    with TraceCollector() as collector:
        flags = ["--uds-path", tmp_path / "tgi", "--max-input-tokens", 200, "--speculate", 2]
        flags += [
            "--dtype",
            "bfloat16",
            "--otlp-endpoint",
            collector.url,
            "--otlp-service-name",
            "s",
        ]
        with Process(PROGRAM, "serve", "org/model", *COMMON, *flags, env=env) as server:
            wait_until(lambda: socket.exists() or server.popen.poll() is not None)
            with Shard(f"unix://{socket}") as shard:
                assert shard.Info().dtype == "BF16", server.log
                assert shard.Info().support_chunking
                limits = shard.Warmup(max_prefill_tokens=4096)
                assert (limits.max_input_tokens, limits.max_total_tokens) == (200, 300)
                with pytest.raises(grpc.RpcError, match="201 tokens"):
                    shard.generate(" a" * 201)
                with pytest.raises(grpc.RpcError, match="within 3"):
                    shard.prefill(0, *(shard.request(n, "a") for n in range(4)))
                [job] = Router(shard).start(200).run([Job("1, 2, 3, 4,", 50)])
                assert (job.output, job.reason) == (" 5, 6,", "STOP_SEQUENCE")
            server.popen.terminate()
            assert server.wait() == 0
    assert not socket.exists()
    assert sum("ATTENTION" in text for text in relayed(server.log)) == 1
    assert ("s", "generate.v3.TextGenerationService/Decode") in {
        (service, span.name) for service, span in collector.spans
    }


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        (["--sharded"], {}, "--num-shard 1"),
        (["--quantize", "bitsandbytes-nf4"], {}, "--quantize bitsandbytes-nf4"),
        (["--kv-cache-dtype", "fp8_e5m2"], {}, "--kv-cache-dtype"),
        ([], {"LORA_ADAPTERS": "org/adapter=a=b"}, "LORA_ADAPTERS"),
        ([], {"ROPE_SCALING": "dynamic", "ROPE_FACTOR": 2}, "dynamic"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(smollm, tmp_path, flags, env, named):
    flags = ["--uds-path", tmp_path / "tgi", "--logger-level", "WARN", *flags]
    assert named in refusal("serve", smollm, *flags, program=PROGRAM, env=env)
