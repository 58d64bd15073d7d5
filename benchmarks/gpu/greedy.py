"""Holds small models' greedy output in bfloat16 to transformers' in float32.

Random weights have many near ties, after which two right answers go separate ways. So transformers
scores our own tokens, and its own rounding in bfloat16 says how near a tie must be to be excused.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from arriero.backends.contract import Sampling
from arriero.engine.request import Request, Token
from arriero.planning.options import RequestedLimits
from benchmarks.gpu import models
from benchmarks.gpu.client import engine_on
from benchmarks.gpu.graphs import Comparison
from benchmarks.gpu.run import Run

# With Llama's heads and vocabulary, so that the later stages find these kernels compiled.
_LLAMA = models.LLAMA31_8B | {"num_hidden_layers": 3, "hidden_size": 1024}
_LLAMA |= {"intermediate_size": 2048, "max_position_embeddings": 4096}
_EXPERTS = _LLAMA | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4}
_EXPERTS |= {"moe_intermediate_size": 128, "norm_topk_prob": True}
_LIMITS = RequestedLimits(kv_cache_tokens=32768, slots=32, step_tokens=512)
_PROMPTS, _TOY_PROMPTS = [2, 15, 16, 17, 40, 130, 511, 700, 1500, 3000] * 2, [2, 17, 40, 130]

_TIE_IN_ERRORS = 4  # Times the error that 95% of transformers' bfloat16 logprobs stay within.
_MOST_ERROR = 2  # Times transformers' own in bfloat16.
_REROUTED_SHARE = 0.03  # Rounding may send a token to another expert, which is no small change.

_Change = Callable[[Any, tuple[Any, ...]], None]
"""Alters a model and its references before it is served."""


class Agreement(NamedTuple):
    same: float
    """The share of our tokens that transformers would choose."""
    wrong: float
    their_wrong: float
    """The share that lose to its choice by more than a near tie, and its own in bfloat16."""
    error: float
    rounding: float
    """The mean error of our logprobs, and that of transformers' in bfloat16."""

    def tokens_agree(self, excused: float) -> bool:
        return self.wrong <= excused + _MOST_ERROR * self.their_wrong

    def logprobs_agree(self) -> bool:
        return self.error <= _MOST_ERROR * self.rounding

    def __str__(self) -> str:
        return (
            f"{self.same:.1%} the same, {self.wrong:.1%} beyond a near tie, "
            f"logprobs {self.error:.3f} off; "
            f"for transformers in bfloat16, {self.their_wrong:.1%} and {self.rounding:.3f}"
        )


def check_llama(run: Run) -> None:
    _check(run, _LLAMA, excused=0)


def check_experts(run: Run, change: _Change | None = None) -> None:
    _check(run, _EXPERTS, _REROUTED_SHARE, change)


def _check(run: Run, shape: models.Shape, excused: float, change: _Change | None = None) -> None:
    shape, device = shape | models.TOY if run.toy else shape, run.device()
    available, graphs = device.free_memory(), Comparison(device)
    model = models.random_model(shape, device)
    _enlarge_weights(model)
    references = copy.deepcopy(model).float(), copy.deepcopy(model)
    for reference in references:
        reference.config._experts_implementation = "eager"  # A plain loop, in any type.
    if change:
        change(model, references)
    backend = models.serve(model, device, available, models.TOY_LIMITS if run.toy else _LIMITS)
    graphs.check(run, backend, shape)

    prompts = [models.random_prompt(shape, n) for n in (_TOY_PROMPTS if run.toy else _PROMPTS)]
    greedy = Sampling(logprobs="raw")
    with engine_on(backend, shape["vocab_size"]) as complete:
        # They end one by one, so that steps of each size run.
        answers = complete([Request(p, 32 + n, greedy) for n, p in enumerate(prompts)])
        prompts.append(max(prompts, key=len)[:-5] + prompts[0])  # From the prefix cache.
        answers += complete([Request(prompts[-1], 32, greedy)])

    found = _agreement(*references, prompts, answers)
    name = f"{sum(map(len, answers))} greedy tokens against transformers"
    passed = found.tokens_agree(excused) and found.logprobs_agree()
    run.check(name, passed, str(found), **found._asdict())
    changed = [models.random_prompt(shape, len(p) // 2) + p[len(p) // 2 :] for p in prompts]
    control = _agreement(*references, changed, answers)
    name = "They disagree if half of each prompt is changed"
    run.check(name, not control.tokens_agree(excused), str(control), **control._asdict())


def _enlarge_weights(model: Any) -> None:
    """With transformers' small initial weights, attention is flat and its mistakes do not show."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.normal_(1, 0.3)
        else:
            weight.normal_(0, 1.3 / math.sqrt(weight.shape[-1]))


def _agreement(
    exact: Any, rounded: Any, prompts: list[list[int]], answers: list[list[Token]]
) -> Agreement:
    parts = []
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor(prompt + [token.id for token in answer], device=exact.device)
        chosen = ids[len(prompt) :, None]
        wide, narrow = (_logprobs(model, ids, len(answer)) for model in (exact, rounded))
        picked = wide.gather(1, torch.cat([chosen, narrow.argmax(1, keepdim=True)], dim=1))
        columns = wide.amax(1, keepdim=True), picked, narrow.gather(1, chosen)
        parts.append(torch.cat(columns, dim=1).cpu())
    best, expected, their_choice, theirs = torch.cat(parts).T
    ours = torch.tensor([token.logprob for answer in answers for token in answer])
    rounding = (theirs - expected).abs()
    tie = _TIE_IN_ERRORS * rounding.quantile(0.95)
    wrong = best - expected > tie, best - their_choice > tie
    each = best == expected, *wrong, (ours - expected).abs(), rounding
    return Agreement(*(float(values.float().mean()) for values in each))


def _logprobs(model: Any, ids: Tensor, count: int) -> Tensor:
    """[count, vocabulary]: the distributions from which the last `count` of `ids` were chosen."""
    logits: Tensor = model(ids[None, :-1], use_cache=False, logits_to_keep=count).logits[0]
    return logits.float().log_softmax(-1)
