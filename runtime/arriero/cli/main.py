"""The `arriero` command. Each subcommand imports what it needs, so that the others start fast."""

import dataclasses
import inspect
import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from arriero import __version__
from arriero.cli import entry, logs
from arriero.cli import options as o
from arriero.cli.aliases import ServeCommand
from arriero.cli.bench import bench
from arriero.errors import ModelError, OptionError
from arriero.planning.reports import REQUIRE_FILES_VARIABLE

log = logging.getLogger(__name__)

_DEFAULT_CONVERSION = "Q8_0"

app = entry.new_app("Serves a language model on the hardware that it finds.")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"arriero {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Prints the version.", callback=_print_version)
    ] = False,
) -> None:
    logs.set_up_logging()


def serve(**values: Any) -> None:
    """Serves MODEL over OpenAI's, Anthropic's and TGI's HTTP APIs and TGI's shard gRPC API.

    Each option is also ARRIERO_<NAME> in the environment.
    """
    from arriero.cli.serve import serve

    options = _with_key(o.ServeOptions(**values))
    logs.set_up_logging(options.log_level, options.json_output)
    for note in options.flag_note or ():
        log.info("%s", note)
    serve(options)


def _with_key(options: o.ServeOptions) -> o.ServeOptions:
    """Keeps these variables when they are empty, which the parser drops, so they are refused."""
    if options.api_key is None:
        options = dataclasses.replace(options, api_key=os.environ.get("ARRIERO_API_KEY"))
    if options.api_key_file is None:
        options = dataclasses.replace(options, api_key_file=os.environ.get("ARRIERO_API_KEY_FILE"))
    return options


# The dataclass is the one list of these options; typer reads it as the command's signature.
serve.__signature__ = inspect.signature(o.ServeOptions)  # type: ignore[attr-defined]
serve.__annotations__ = dict(o.ServeOptions.__annotations__)
app.command(cls=ServeCommand, context_settings=o.ENVIRONMENT)(serve)


def serve_options(model: str, **given: Any) -> o.ServeOptions:
    """Builds options as `arriero serve` does: from `given`, then the environment, then defaults."""
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in given.items()
        if value is not None
    ]
    return parse_serve_arguments([*flags, "--", model])


def parse_serve_arguments(arguments: list[str]) -> o.ServeOptions:
    parser = typer.Typer(add_completion=False)
    command = parser.command(
        cls=ServeCommand, context_settings=o.ENVIRONMENT, add_help_option=False
    )
    command(o.ServeOptions)
    options: o.ServeOptions = parser(arguments, standalone_mode=False)
    return options


@app.command()
def check(
    arguments: Annotated[
        list[str], typer.Argument(help="The arguments of `arriero serve`, after --.")
    ],
    facts: Annotated[
        str | None, typer.Option(help="The output of `arriero inspect --json`, to check sizes too.")
    ] = None,
    draft_facts: Annotated[
        str | None, typer.Option(help="The same for the draft model, to count it with --facts.")
    ] = None,
    memory: Annotated[
        int | None,
        typer.Option(help="Bytes of memory on each accelerator, or on a CPU host.", min=0),
    ] = None,
    devices: Annotated[
        int, typer.Option(help="How many devices the model is split over.", min=1)
    ] = 1,
    output: Annotated[
        Path | None, typer.Option(help="Also writes any error to this file, as JSON.")
    ] = None,
    require_files: Annotated[
        bool,
        typer.Option(
            "--require-files",
            help="Fails if the file of --chat-template is not here, instead of passing over it.",
            envvar=REQUIRE_FILES_VARIABLE,
        ),
    ] = False,
) -> None:
    """Fails if `arriero serve` would refuse these arguments. It opens no model and no device."""
    from arriero.cli import check, inspection, keys

    with inspection.reporting_errors_to(output):
        try:
            options = _with_key(parse_serve_arguments(arguments))
        except typer.TyperException as error:
            raise OptionError(error.format_message()) from None
        logs.set_up_logging(options.log_level, options.json_output)
        check.check_options(options)
        keys.check_keys(options)
        check.check_template(options, require_files)
        if facts:
            draft = check.parse_facts(draft_facts, "--draft-facts") if draft_facts else None
            check.check_model(options, check.parse_facts(facts), memory, devices, draft)
    print("Nothing to refuse.")


@app.command("inspect", context_settings=o.ENVIRONMENT)
def inspect_model(
    model: o.Model,
    as_json: Annotated[bool, typer.Option("--json", help="Prints one JSON object.")] = False,
    revision: o.Revision = None,
    task: o.Task = "auto",
    backend: o.SizedBackend = "auto",
    quantize: o.Quantize = None,
    max_batch_size: o.SizedBatch = None,
    rope_scaling: o.RopeScaling = None,
    rope_factor: o.RopeFactor = None,
    trust_remote_code: o.TrustRemoteCode = False,
    cache_dir: o.CacheDir = None,
    output: Annotated[
        Path | None, typer.Option(help="Also writes the JSON, or the error as JSON, to this file.")
    ] = None,
) -> None:
    """Prints MODEL's facts and memory needs. It reads headers, never whole weights."""
    from arriero.cli import inspection
    from arriero.model.adapters.opening import open_model
    from arriero.model.architectures.rope import RopeOverride
    from arriero.model.cache import Cache
    from arriero.planning.options import DEFAULT_SLOTS, PlanOptions, RequestedLimits

    limits = RequestedLimits(slots=max_batch_size or DEFAULT_SLOTS)
    options = PlanOptions(backend, quantize, limits=limits, task=task)
    with inspection.reporting_errors_to(output):
        rope = RopeOverride.of(rope_scaling, rope_factor)
        checkpoint, adapter = open_model(model, Cache(cache_dir), revision, rope)
        inspection.check_can_load(checkpoint, task, trust_remote_code, output)
        inspection.print_report(checkpoint, adapter, options, as_json, output)


@app.command(context_settings=o.ENVIRONMENT)
def convert(
    model: o.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The GGUF file to write.")],
    quantize: o.Quantize = _DEFAULT_CONVERSION,
    revision: o.Revision = None,
    rope_scaling: o.RopeScaling = None,
    rope_factor: o.RopeFactor = None,
    n_threads: o.Threads = None,
    cache_dir: o.CacheDir = None,
) -> None:
    """Converts a safetensors checkpoint to a GGUF file that any llama.cpp can run."""
    from arriero.backends import conversion, host
    from arriero.model.adapters.opening import open_model
    from arriero.model.architectures.rope import RopeOverride
    from arriero.model.cache import Cache
    from arriero.model.formats.safetensors_checkpoint import SafetensorsCheckpoint
    from arriero.planning.weight_types import GGUF_TYPES, parse_type
    from arriero.units import format_bytes

    weight_type = parse_type("quantize", quantize or _DEFAULT_CONVERSION, GGUF_TYPES)
    if output.exists() and not (output.is_file() and output.suffix.lower() == ".gguf"):
        raise OptionError(f"{output} exists and is no .gguf file; give -o a file's name.")
    rope = RopeOverride.of(rope_scaling, rope_factor)
    checkpoint, adapter = open_model(model, Cache(cache_dir), revision, rope)
    if adapter:
        raise ModelError(
            f"{adapter.name} has a LoRA adapter, which the file would lack; convert its base and "
            "serve the adapter with --lora, or merge them with PEFT first."
        )
    if not isinstance(checkpoint, SafetensorsCheckpoint):
        raise ModelError(f"{checkpoint.name} is GGUF already; name a safetensors checkpoint.")
    conversion.convert(checkpoint, output, weight_type, n_threads or host.compute_threads())
    print(f"Wrote {output}: {weight_type}, {format_bytes(output.stat().st_size)}")


@app.command(context_settings=o.ENVIRONMENT)
def chat(
    url: o.Url = o.DEFAULT_URL,
    api_key: o.ServerKey = None,
    model: o.ServerModel = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Sampling temperature. Default: the server's.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer, in tokens.")] = None,
) -> None:
    """Chats in the terminal. /clear starts a new conversation; /exit or Ctrl-D quits."""
    from arriero.cli.chat import run_chat

    run_chat(url, api_key, model, system, {"temperature": temperature, "max_tokens": max_tokens})


app.command(context_settings=o.ENVIRONMENT)(bench)


def main() -> None:
    entry.run(app)
