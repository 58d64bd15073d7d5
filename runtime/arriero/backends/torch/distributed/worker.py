"""A worker process: any rank but a host's first. ranks.py starts it and sends steps to stdin."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from arriero.backends.out_of_memory import explaining_memory
from arriero.backends.torch.devices.start import start_torch
from arriero.backends.torch.distributed.pipe import read_messages
from arriero.errors import ArrieroError


def main() -> None:
    """Never returns: at exit NCCL's clean-up would wait for ranks that have gone, or for graphs."""
    messages = read_messages(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    fields, code = json.loads(next(messages)), 1
    try:
        with explaining_memory():
            _follow(fields, messages)
        code = 0
    except ArrieroError as error:
        Path(fields["failures"], str(fields["rank"])).write_text(str(error))
    except Exception as error:
        traceback.print_exc()
        Path(fields["failures"], str(fields["rank"])).write_text(f"{type(error).__name__}: {error}")
    finally:
        os._exit(code)


def _follow(fields: dict[str, Any], messages: Iterator[bytes]) -> None:
    number = fields["rank"] % (fields["ranks"] // fields["hosts"])
    device = start_torch("torch", fields["kind"], fields["threads"], number)

    from arriero.backends.torch import serving
    from arriero.backends.torch.distributed import ranks
    from arriero.backends.torch.model.pretrained import Pretrained
    from arriero.model.architectures.rope import RopeOverride
    from arriero.model.cache import Cache
    from arriero.model.checkpoint import open_checkpoint

    job = ranks.Job(**fields)
    if job.programs:
        device.keep_programs_in(Path(job.programs))
    checkpoint = open_checkpoint(job.model, Cache(), rope=RopeOverride(*job.rope))
    pretrained = Pretrained(checkpoint, job.trust_remote_code)
    split = ranks.join(job, device, pretrained.config)
    ranks.least(device.free_memory(), device)
    model = pretrained.load(job.weight_type, job.keep_quantized, distributed_config=split)
    serving.follow(model, checkpoint.facts, device, messages, job.lora_ranks)


def _exit_with_parent(parent: int) -> None:
    """Exits when the parent does. A worker in a collective would miss EOF, and hold its GPU."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    main()
