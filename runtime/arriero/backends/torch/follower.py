"""The program of every rank but the first. ranks.py starts it and feeds it."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np

from arriero.backends.torch.start import start_torch


def main() -> None:
    source = sys.stdin.buffer
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    fields = json.loads(source.readline())
    device = start_torch("torch", fields["kind"], fields["threads"], fields["rank"])

    import torch

    from arriero.backends.contract import Capacity
    from arriero.backends.paged.layout import Shapes, step_packing
    from arriero.backends.torch import loader, ranks
    from arriero.backends.torch.pretrained import Pretrained
    from arriero.backends.torch.shard import Shard
    from arriero.model.cache import Cache
    from arriero.model.checkpoint import open_checkpoint
    from arriero.model.rope import RopeOverride

    job = ranks.Job(**fields)
    if job.programs:
        device.keep_programs_in(Path(job.programs))
    checkpoint = open_checkpoint(job.model, Cache(), rope=RopeOverride(*job.rope))
    pretrained = Pretrained(checkpoint, job.trust_remote_code)
    split = ranks.join(job, device, pretrained.config)
    ranks.least(device.free_memory(), device)
    model = pretrained.load(job.weight_type, distributed_config=split)
    survey = loader.prepare(model, device, checkpoint.facts.context_length)
    shapes = Shapes(Capacity(**json.loads(source.readline())), device.least_bucket)
    shard = Shard(model, survey.layers, shapes, device)
    shard.compile()

    with torch.no_grad():
        while header := source.read(ranks.STEP_HEADER.size):
            bucket, rows = ranks.STEP_HEADER.unpack(header)
            words = bytearray(source.read(4 * step_packing(shapes, bucket).size))
            shard(bucket, np.frombuffer(words, np.int32), rows)
            if rows:
                ranks.share_drawn(shard.drawn)
    os._exit(0)  # NCCL's clean-up would wait for the rank that has gone.


def _end_with(parent: int) -> None:
    """Inside a collective it would not see its input close, and would keep the GPU's memory."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    main()
