"""The stages, in the order in which they run."""

from typing import NamedTuple


class Stage(NamedTuple):
    function: str
    """Under benchmarks.gpu. It takes a `Run`."""
    seconds: int
    """Its share of the time limit: a guess at what it takes on an H100, with Triton's compiling."""


STAGES = {
    "host": Stage("host:describe", 35),
    "greedy": Stage("greedy:check_llama", 55),
    "graphs": Stage("graphs:check_llama", 55),
    "memory": Stage("memory:check", 55),
    "experts": Stage("greedy:check_experts", 45),
    "quantized": Stage("quantized:check", 50),
    "speed": Stage("speed:measure", 85),
    "profile": Stage("profiles:write", 50),
    "transformers": Stage("speed:measure_transformers", 30),
    # Last, so that it gets all the time that is left: it compiles the most.
    "kernels": Stage("kernels:check", 120),
}
