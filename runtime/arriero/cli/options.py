"""The options of `arriero serve`. Each is also ARRIERO_<NAME> in the environment."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from arriero.net.memory_estimate import DEFAULT_PAYLOAD_LIMIT
from arriero.planning.aliases import MAX_GPU_LAYERS
from arriero.planning.backends import BACKEND_CHOICES, MAX_SLOTS
from arriero.planning.options import (
    DEFAULT_LORA_RANKS,
    DEFAULT_MICRO_BATCH_TOKENS,
    MAX_LORA_RANKS,
    TASK_CHOICES,
)
from arriero.planning.weight_types import GGUF_TYPES

ENVIRONMENT = {"auto_envvar_prefix": "ARRIERO"}
SAME_ON_ALL_HOSTS = (
    *("rope_scaling", "rope_factor", "max_total_tokens", "max_input_tokens", "max_batch_size"),
    *("max_batch_total_tokens", "max_batch_prefill_tokens"),
)

if TYPE_CHECKING:
    BackendChoice = str
    TaskChoice = str
else:
    BackendChoice = Literal[BACKEND_CHOICES]
    TaskChoice = Literal[TASK_CHOICES]


def _options(panel: str) -> Any:
    def option(about: str, *names: str, **more: Any) -> Any:
        more = {"show_envvar": False, "case_sensitive": False} | more
        return typer.Option(*names, help=about, rich_help_panel=panel, **more)

    return option


_model, _network, _limit = _options("Model"), _options("Network"), _options("Limits")
_llama, _operation = _options("llama.cpp"), _options("Operation")
_hosts = _options("Several hosts")

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A Hub id, repo:Q4_K_M, hf://repo/file.gguf, an https:// GGUF, a folder, a file, "
        "or an s3://, gs://, az:// or oci:// address.",
    ),
]
Revision = Annotated[
    str | None,
    _model("The Hub branch, tag or commit, or what `inspect` reports for a store or a registry."),
]
CacheDir = Annotated[
    Path | None, _model("The folder for downloads and conversions. Default: ~/.cache/arriero.")
]
Quantize = Annotated[
    str | None,
    _model(
        f"The weights' type: {', '.join(GGUF_TYPES)}. On JAX, int8. "
        "A quantized checkpoint needs none, and accepts its own, such as awq."
    ),
]
TrustRemoteCode = Annotated[
    bool, _model("On torch, lets the model's own Python code run.", "--trust-remote-code")
]
# A pod's variables also reach its inspection, where they need not hold for a CPU.
SizedBackend = Annotated[
    BackendChoice, _model("The backend to size a CPU's memory for.", allow_from_autoenv=False)
]
SizedBatch = Annotated[
    int | None,
    _limit("The batch size to size for.", min=1, max=MAX_SLOTS, allow_from_autoenv=False),
]
Task = Annotated[
    TaskChoice,
    _model("What the model is served for. auto reads it from the model's files."),
]
RopeScaling = Annotated[
    str | None,
    _model(
        "Replaces the model's RoPE scaling: none, linear, yarn or llama3.",
        envvar=["ARRIERO_ROPE_SCALING", "ROPE_SCALING"],
    ),
]
RopeFactor = Annotated[
    float | None,
    _model(
        "Replaces the model's RoPE scaling factor.", envvar=["ARRIERO_ROPE_FACTOR", "ROPE_FACTOR"]
    ),
]
Threads = Annotated[
    int | None,
    _model(
        "Compute threads. Default, or 0: one for each physical core within the CPU quota.",
        min=0,
        max=512,
    ),
]


DEFAULT_URL = "http://127.0.0.1:8080"
Url = Annotated[str, typer.Option(help="The base URL of any OpenAI-compatible server.")]
ServerKey = Annotated[str | None, typer.Option(help="The server's API key, if it has one.")]
ServerModel = Annotated[
    str | None,
    typer.Option(
        "--model", "-m", help="The model's name. Default: the first that the server lists."
    ),
]


@dataclass(frozen=True)
class ServeOptions:
    model: Model
    revision: Revision = None
    served_model_name: Annotated[
        str | None, _model("The model's name in the APIs. Default: MODEL.")
    ] = None
    task: Task = "auto"
    backend: Annotated[
        BackendChoice,
        _model("What runs the model. auto chooses by device and model, and logs why."),
    ] = "auto"
    device: Annotated[
        Literal["auto", "cpu", "gpu", "tpu"],
        _model("auto takes a TPU, then a GPU, then the CPU. A named device must be present."),
    ] = "auto"
    quantize: Quantize = None
    dtype: Annotated[
        Literal["float16", "bfloat16", "float32"] | None,
        _model("Keeps the weights unquantized, in this type. auto is the default."),
    ] = None
    num_shard: Annotated[
        int | None,
        _model(
            "On torch, the tensor-parallel size on each host. Default: all its GPUs.", min=1, max=64
        ),
    ] = None
    tensor_parallel_size: Annotated[
        int | None,
        _model(
            "The devices to split over, on all hosts together. Only torch can be told another "
            "number than it would use.",
            min=1,
            max=1 << 16,
        ),
    ] = None
    gpu_layers: Annotated[
        int | None,
        _model(
            "The most layers to keep on a GPU, if there is one. 0 runs on the CPU.",
            min=0,
            max=MAX_GPU_LAYERS,
        ),
    ] = None
    trust_remote_code: TrustRemoteCode = False
    rope_scaling: RopeScaling = None
    rope_factor: RopeFactor = None
    generation_config: Annotated[
        str, _model("Where sampling defaults come from: auto (the model), none, or a folder.")
    ] = "auto"
    chat_template: Annotated[
        Path | None,
        _model("A Jinja file that replaces the model's chat templates.", metavar="FILE"),
    ] = None
    parse_special_tokens: Annotated[
        bool,
        _model(
            "Special tokens written in messages, tools and results count as real tokens, "
            "not as text.",
            "--parse-special-tokens",
        ),
    ] = False
    draft_model: Annotated[
        str | None,
        _model(
            "A small model with the same vocabulary, which proposes tokens for speculative "
            "decoding. Any form of MODEL.",
            metavar="MODEL",
        ),
    ] = None
    draft_revision: Annotated[
        str | None, _model("The same as --revision, for the draft model.")
    ] = None
    lora: Annotated[
        list[str] | None,
        _model(
            "A LoRA adapter, which requests pick by NAME. SOURCE is any form of MODEL. Repeatable.",
            metavar="NAME=SOURCE",
        ),
    ] = None
    lora_file: Annotated[
        Path | None,
        _model(
            'A JSON list of more adapters, each {"name", "source"}. Changes need no restart.',
            metavar="FILE",
        ),
    ] = None
    max_total_lora_rank: Annotated[
        int | None,
        _model(
            "What the ranks of all adapters may sum to, which bounds their memory. Default: those "
            f"of --lora, and {DEFAULT_LORA_RANKS} more with --lora-file.",
            min=1,
            max=MAX_LORA_RANKS,
        ),
    ] = None
    cache_dir: CacheDir = None
    # The operator sets this one, as ARRIERO_PLAN.
    plan: Annotated[
        str | None, _model("The plan that the operator sized this pod for.", hidden=True)
    ] = None
    # The parser sets this one, as it runs before logging is set up.
    flag_note: Annotated[
        list[str] | None, _model("What became of another server's flag.", hidden=True)
    ] = None

    host: Annotated[str, _network("The address for HTTP and gRPC.")] = "127.0.0.1"
    port: Annotated[int, _network("The HTTP port. 0 takes a free one.", min=0, max=65535)] = 8080
    grpc_port: Annotated[
        int, _network("The gRPC port, for TGI's shard API. 0 takes a free one.", min=0, max=65535)
    ] = 50051
    uds_path: Annotated[str | None, _network("Also serves the shard API on the socket PATH-0.")] = (
        None
    )
    api_key: Annotated[
        str | None,
        _network(
            "A key for HTTP and TCP gRPC. Clients send it as a bearer token, or in x-api-key."
        ),
    ] = None
    api_key_file: Annotated[
        str | None,
        _network(
            "A file with one such key a line, in place of --api-key. Changes need no restart.",
            metavar="PATH",
        ),
    ] = None
    cors_allow_origin: Annotated[
        list[str] | None,
        _network("An origin that browsers may call from. Repeatable. Default: any."),
    ] = None
    payload_limit: Annotated[int, _network("The largest HTTP request body, in bytes.", min=1)] = (
        DEFAULT_PAYLOAD_LIMIT
    )
    request_memory: Annotated[
        int | None,
        _network(
            "Bytes for all HTTP requests in flight; more get 429. Default: 64 MiB on a CPU, "
            "and 512 MiB beside an accelerator.",
            min=1 << 20,
        ),
    ] = None
    max_connections: Annotated[
        int | None,
        _network(
            "The most open HTTP connections. Default: --max-concurrent-requests plus 1024.", min=2
        ),
    ] = None

    hosts: Annotated[int, _hosts("How many hosts the model is split over.", min=1, max=1024)] = 1
    host_index: Annotated[
        int | None, _hosts("This host's number, from 0. Host 0 serves the APIs.", min=0)
    ] = None
    coordinator: Annotated[
        str | None, _hosts("The address at which the others join host 0, as HOST:PORT.")
    ] = None
    join_timeout: Annotated[
        float,
        _hosts("Seconds to wait for the other hosts, at each stage of start-up.", min=0.1, max=1e6),
    ] = 600.0
    host_timeout: Annotated[
        float, _hosts("Seconds of silence after which a host counts as gone.", min=2)
    ] = 20.0

    max_total_tokens: Annotated[
        int | None, _limit("The context: prompt plus output. Default: what fits in memory.", min=2)
    ] = None
    max_input_tokens: Annotated[
        int | None, _limit("The longest prompt. Default: one token less than the context.", min=1)
    ] = None
    max_new_tokens: Annotated[
        int | None,
        _limit("The longest output. Default: the limit in the model's generation config.", min=1),
    ] = None
    max_batch_size: Annotated[
        int | None,
        _limit(
            "The most sequences in a batch. llama.cpp allows up to 256. Default: 128, and up to "
            "1024 on an accelerator with memory to spare.",
            min=1,
            max=MAX_SLOTS,
        ),
    ] = None
    max_batch_total_tokens: Annotated[
        int | None,
        _limit("The KV cache's size in tokens. Default: chosen from the free memory.", min=2),
    ] = None
    max_batch_prefill_tokens: Annotated[
        int | None,
        _limit(
            "The token budget of one step. A longer prompt is prefilled in chunks. Default: 512, "
            "and up to 8192 on an accelerator with memory to spare.",
            min=1,
            max=1 << 20,
        ),
    ] = None
    max_concurrent_requests: Annotated[
        int | None,
        _limit(
            "The most HTTP requests that run or wait at once. More get a 429. Default: 128, or "
            "the batch size if that is more.",
            min=1,
        ),
    ] = None
    speculate: Annotated[
        int | None,
        _limit(
            "Draft tokens for speculative decoding. Default: chosen from the measured "
            "acceptance rate and cost.",
            min=0,
            max=32,
        ),
    ] = None

    n_threads: Threads = None
    n_threads_batch: Annotated[
        int | None,
        _llama("Threads for steps of more than one token. Default: --n-threads.", min=0, max=512),
    ] = None
    max_physical_batch_total_tokens: Annotated[
        int, _llama("The micro-batch size in tokens (n_ubatch).", min=1, max=1 << 20)
    ] = DEFAULT_MICRO_BATCH_TOKENS
    # Its flag is an alias of --gpu-layers, which sets this once llama.cpp is chosen for a GPU.
    n_gpu_layers: Annotated[int | None, _llama("Layers to offload.", hidden=True)] = None
    split_mode: Annotated[
        str, _llama("How to split over GPUs: layer, row, or the number of one GPU to use.")
    ] = "layer"
    numa: Annotated[
        Literal["disabled", "distribute", "isolate", "numactl", "mirror"],
        _llama("How threads are placed on NUMA nodes."),
    ] = "disabled"
    disable_mmap: Annotated[
        bool, _llama("Reads the weights into memory instead of mapping the file.", "--disable-mmap")
    ] = False
    use_mlock: Annotated[bool, _llama("Pins the weights in memory.", "--use-mlock")] = False
    disable_offload_kqv: Annotated[
        bool, _llama("Keeps attention and the KV cache off the GPU.", "--disable-offload-kqv")
    ] = False
    disable_flash_attention: Annotated[
        bool, _llama("Turns off flash attention.", "--disable-flash-attention")
    ] = False
    type_k: Annotated[str, _llama("The type of cached keys, such as f16 or q8_0.")] = "f16"
    type_v: Annotated[str, _llama("The type of cached values.")] = "f16"
    host_cache_tokens: Annotated[
        int | None,
        _llama(
            "Tokens of evicted prefixes to keep in host memory. Default: up to the KV "
            "cache's size.",
            min=0,
        ),
    ] = None

    json_output: Annotated[bool, _operation("Logs as JSON lines.", "--json-output")] = False
    log_level: Annotated[str, _operation("DEBUG, INFO, WARN, ERROR or OFF.")] = "INFO"
    otlp_endpoint: Annotated[
        str | None, _operation("The collector that gets traces, over OTLP/gRPC.")
    ] = None
    otlp_service_name: Annotated[str, _operation("The service's name in traces.")] = "arriero"
    watermark_gamma: Annotated[
        float, _operation("The share of the vocabulary on a watermark's green list.", min=0, max=1)
    ] = 0.5
    watermark_delta: Annotated[
        float, _operation("The bias that a watermark adds to green tokens' logits.", min=0, max=100)
    ] = 2.0
    drain_timeout: Annotated[
        float, _operation("Seconds that requests get to finish after SIGTERM.", min=0)
    ] = 90.0
    step_timeout: Annotated[
        float, _operation("Seconds after which a step counts as stuck, and health fails.", min=0.1)
    ] = 600.0
    shard_idle_timeout: Annotated[
        float,
        _operation(
            "Seconds until an idle shard client loses its batches and reserved capacity.", min=0.1
        ),
    ] = 120.0
