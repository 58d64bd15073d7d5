"""Chooses what a model is served for, and refuses what does not go with that."""

from typing import cast

from arriero.errors import Part, Reason, Setting
from arriero.planning.architectures import ENCODER_FAMILIES, GGUF_ENCODERS
from arriero.planning.errors import PlanError
from arriero.planning.facts import ModelFacts, Task
from arriero.planning.options import PlanOptions


def task_of(facts: ModelFacts, options: PlanOptions) -> Task:
    return (facts.task or "generate") if options.task == "auto" else cast(Task, options.task)


def no_room_for_answer(inputs: int, total: int) -> PlanError:
    cause: list[Part] = [Setting("max_input_tokens"), f" ({inputs}) must be below "]
    cause += [Setting("max_total_tokens"), f" ({total}), to leave room for an answer"]
    return PlanError(Reason.LIMIT_EXCEEDED, cause, ["lower it"])


def check_task(facts: ModelFacts, options: PlanOptions) -> None:
    task, own = task_of(facts, options), facts.task or "generate"
    is_encoder = facts.architecture in (*ENCODER_FAMILIES, *GGUF_ENCODERS)
    if task != own and (task == "rerank" or (task == "generate" and is_encoder)):
        lack = "has no head that scores a pair" if task == "rerank" else "is an encoder"
        cause: list[Part] = [Setting("task"), f" is {task}, but the model {lack}"]
        raise PlanError(Reason.MODEL_UNUSABLE, cause, ["leave it out, or use another model"])
    inputs, total = options.limits.min_context_tokens - 1, options.limits.context_tokens
    if task == "generate" and total and inputs >= total:
        raise no_room_for_answer(inputs, total)
    if task != "generate" and (facts.lora_rank or options.max_total_lora_rank):
        cause = [f"adapters work only on a model that generates text, and the task is {task}"]
        raise PlanError(Reason.MODEL_UNUSABLE, cause, ["merge the adapter into its base"])
