"""The `text-generation-server` command, which TGI's launcher finds on PATH and calls."""

import contextlib
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from arriero.cli import entry, logs
from arriero.cli import options as o
from arriero.errors import ModelError, OptionError
from arriero.planning.backends import MAX_SLOTS

log = logging.getLogger(__name__)

app = entry.new_app(
    "Runs Arriero as a shard, with the command name and options that TGI's launcher uses."
)

# The launcher sets these whether or not anyone asked for them.
_UNUSED_VARIABLES = ("ATTENTION", "PREFIX_CACHING", "CUDA_GRAPHS", "CUDA_MEMORY_FRACTION")

_JsonOutput = Annotated[bool, typer.Option("--json-output")]
_TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="On torch, lets the model's own code run.")
]


def _variable(name: str, **more: Any) -> Any:
    return typer.Option(envvar=[f"ARRIERO_{name}", name], **more)


@app.command(context_settings=o.ENVIRONMENT)
def serve(
    model_id: str,
    revision: o.Revision = None,
    uds_path: str = "/tmp/text-generation-server",
    logger_level: str = "INFO",
    json_output: _JsonOutput = False,
    otlp_endpoint: str | None = None,
    otlp_service_name: str = "text-generation-inference.server",
    max_input_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    sharded: Annotated[bool, typer.Option("--sharded")] = False,
    quantize: o.Quantize = None,
    dtype: Literal["float16", "bfloat16", "float32"] | None = None,
    kv_cache_dtype: str | None = None,
    speculate: Annotated[int, typer.Option(min=0, max=32)] = 0,
    trust_remote_code: _TrustRemoteCode = False,
    max_total_tokens: Annotated[int | None, _variable("MAX_TOTAL_TOKENS", min=2)] = None,
    max_batch_size: Annotated[int | None, _variable("MAX_BATCH_SIZE", min=1, max=MAX_SLOTS)] = None,
    watermark_gamma: Annotated[float | None, _variable("WATERMARK_GAMMA", min=0, max=1)] = None,
    watermark_delta: Annotated[float | None, _variable("WATERMARK_DELTA", min=0, max=100)] = None,
) -> None:
    """Serves the shard API on UDS_PATH-0. ARRIERO_<NAME> sets any option of `arriero serve`."""
    from arriero.cli.main import serve_options
    from arriero.cli.serve import serve

    _set_up_logging(logger_level, json_output)
    if sharded:
        raise OptionError("--sharded is not supported; give the launcher --num-shard 1.")
    if kv_cache_dtype:
        raise OptionError(
            "--kv-cache-dtype is not supported; set ARRIERO_TYPE_K and ARRIERO_TYPE_V to q8_0."
        )
    if unused := [name for name in _UNUSED_VARIABLES if name in os.environ]:
        log.info("The launcher sets %s, which this shard has no use for", ", ".join(unused))
    options = serve_options(
        model_id,
        revision=revision,
        uds_path=uds_path,
        otlp_endpoint=otlp_endpoint,
        otlp_service_name=otlp_service_name,
        max_input_tokens=max_input_tokens,
        max_total_tokens=max_total_tokens,
        max_batch_size=max_batch_size,
        quantize=quantize,
        dtype=dtype,
        speculate=speculate,
        trust_remote_code=trust_remote_code or None,
        watermark_gamma=watermark_gamma,
        watermark_delta=watermark_delta,
        cache_dir=_cache_dir(),
    )
    adapters = [*(options.lora or ()), *_lora_values(os.environ.get("LORA_ADAPTERS", ""))]
    serve(replace(options, lora=adapters), on_tcp=False)


def _lora_values(listed: str) -> list[str]:
    """TGI's id, id@revision, id=path and id=path@revision, as values of --lora."""
    values = []
    for item in filter(None, map(str.strip, listed.split(","))):
        if not (match := re.fullmatch(r"([^=@]+)(?:=([^=@]+))?(?:@([^=@]+))?", item)):
            raise OptionError(
                "LORA_ADAPTERS has a malformed entry; give id, id@revision or id=path, "
                "with commas between them."
            )
        name, path, revision = match.groups()  # As in TGI, a path has no use for a revision.
        values.append(f"{name}={path or (f'hf://{name}@{revision}' if revision else name)}")
    return values


@app.command(context_settings=o.ENVIRONMENT)
def download_weights(
    model_id: str,
    revision: o.Revision = None,
    extension: Literal[".safetensors", ".gguf"] = ".safetensors",
    logger_level: str = "INFO",
    json_output: _JsonOutput = False,
    auto_convert: bool = True,
    merge_lora: Annotated[bool, typer.Option("--merge-lora")] = False,
    trust_remote_code: _TrustRemoteCode = False,
) -> None:
    """Downloads the files that `serve` will need, whether safetensors or GGUF."""
    from arriero.model.adapters.opening import open_adapter, open_model
    from arriero.model.cache import Cache

    _set_up_logging(logger_level, json_output)
    cache, adapter = Cache(_cache_dir()), None
    if not merge_lora:  # Perhaps one of LORA_ADAPTERS, whose config's base is not wanted.
        with contextlib.suppress(ModelError):  # Opening it as a model reports any real problem.
            adapter = open_adapter(model_id, cache, revision)
    if not adapter:
        checkpoint, adapter = open_model(model_id, cache, revision)
        checkpoint.fetch()
    if adapter:
        adapter.fetch()
    log.info("The files of %s are in place", (adapter or checkpoint).name)


def _set_up_logging(level: str, as_json: bool) -> None:
    """The launcher always passes a level, so ARRIERO_LOG_LEVEL overrides it."""
    logs.set_up_logging(os.environ.get("ARRIERO_LOG_LEVEL") or level, as_json, for_launcher=True)


def _cache_dir() -> Path | None:
    """TGI's images mount their volume where HUGGINGFACE_HUB_CACHE points."""
    if own := os.environ.get("ARRIERO_CACHE_DIR"):
        return Path(own)
    if os.environ.get("WEIGHTS_CACHE_OVERRIDE"):
        raise OptionError("WEIGHTS_CACHE_OVERRIDE is not supported; give its folder as the model.")
    shared = os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(shared, "arriero") if shared else None


def main() -> None:
    entry.run(app)
