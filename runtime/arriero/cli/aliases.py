"""Lets `arriero serve` take other servers' flags. `planning.aliases` has their table."""

import logging
import os
from dataclasses import replace
from typing import Any

from arriero.cli.help import Command, Sections
from arriero.cli.options import ServeOptions
from arriero.errors import OptionError, Setting
from arriero.planning import aliases
from arriero.planning.plan import Plan, make_plan

log = logging.getLogger(__name__)


class ServeCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if param.param_type_name == "option"]
        with_value = {
            name for option in options if not getattr(option, "is_flag", 0) for name in option.opts
        }
        known = {name for option in options for name in option.opts}
        # These take other servers' values, so their variables are translated as first flags.
        shared = [name for alias in aliases.ALIASES for name in alias.theirs if name in known]
        try:
            translation = aliases.translate([*_from_environment(shared), *args], with_value)
        except OptionError as error:
            ctx.fail(str(error))
        for option in options:
            if {*shared, *translation.defaults}.intersection(option.opts):
                option.allow_from_autoenv = False  # type: ignore[attr-defined]
        for flag in translation.flags:
            # The parser would read -ts as -t and -s, and name the wrong one.
            if not flag.startswith("--") and flag not in known:
                ctx.fail(f"No such option: {flag.partition('=')[0]}")
        notes = [f"--flag-note={note}" for note in translation.notes]
        return super().parse_args(ctx, [*translation.flags, *notes, "--", *translation.positional])

    def more_help(self) -> Sections:
        rows = [
            (", ".join(aliases.MODEL_FLAGS), "MODEL"),
            (", ".join(aliases.REPO_FLAGS), "MODEL, as a Hub repository"),
            (", ".join(aliases.FILE_FLAGS), "The GGUF file in that repository"),
        ]
        for alias in aliases.ALIASES:
            if theirs := [name for name in alias.theirs if name != alias.ours]:
                rows.append((", ".join(theirs), alias.ours))
        ignored = ", ".join([*aliases.IGNORED_SWITCHES, *aliases.IGNORED_OPTIONS])
        rows += [
            ("-fa off, --flash-attn off", "--disable-flash-attention"),
            ("-kvu, --kv-unified", "Keeps -np from dividing -c among the sequences"),
            (f"{ignored}, --reasoning-format", "Accepted, with no effect"),
        ]
        return {"vLLM's and llama-server's flags": rows}


def _from_environment(flags: list[str]) -> list[str]:
    variables = {flag: f"ARRIERO_{flag[2:].replace('-', '_').upper()}" for flag in flags}
    return [f"{flag}={value}" for flag, name in variables.items() if (value := os.getenv(name))]


def before_planning(options: ServeOptions) -> ServeOptions:
    """With no device named, no layers on a GPU means the CPU, as it does in llama-server."""
    on_cpu = options.device == "auto" and options.gpu_layers == 0
    return replace(options, device="cpu") if on_cpu else options


def after_planning(options: ServeOptions, plan: Plan) -> tuple[ServeOptions, Plan]:
    """Applies the flags that any backend accepts, as long as it already does what they ask."""
    backend, layers, size = plan.backend, options.gpu_layers, options.tensor_parallel_size
    if layers is not None:
        if plan.hardware.kind != "gpu":
            log.info("The count of GPU layers has no effect, as no GPU is in use")
        elif "n_gpu_layers" in backend.options:
            options = replace(options, n_gpu_layers=layers)
        elif layers < plan.source.layers:
            raise _refusal("gpu_layers", layers, plan, "keeps all layers on the GPU", "llamacpp")
    if size is None:
        return options, plan
    if "num_shard" not in backend.options:
        if size != plan.devices:
            does = (
                f"uses {plan.devices} {plan.hardware.kind.upper()}{'s' * (plan.devices > 1)} here"
            )
            raise _refusal("tensor_parallel_size", size, plan, does, "torch")
        log.info("--tensor-parallel-size %d has no effect, as that is already so", size)
        return options, plan
    each, left = divmod(size, options.hosts)
    if left or options.num_shard not in (None, each):
        raise OptionError(
            Setting("tensor_parallel_size"),
            " must be ",
            Setting("num_shard"),
            " times ",
            Setting("hosts"),
            "; change it, or leave it out.",
        )
    plan = make_plan(plan.source, plan.hardware, replace(plan.options, num_shard=each))
    return replace(options, num_shard=each), plan


def _refusal(name: str, value: int, plan: Plan, does: str, able: str) -> OptionError:
    return OptionError(
        Setting(name),
        f" is {value}, and the {plan.backend.name} backend {does}; leave it out, or set ",
        Setting("backend", able),
        ".",
    )
