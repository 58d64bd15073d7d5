"""The rules for sampling and finish reasons that TGI's HTTP and shard APIs share."""

from typing import Literal

from arriero.engine.request import Finish

TgiReason = Literal["length", "eos_token", "stop_sequence"]

_REASONS: dict[str, TgiReason] = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}


def is_sampling(
    do_sample: bool, temperature: float, top_k: int, top_p: float, typical_p: float
) -> bool:
    """Any option that shapes a distribution turns sampling on. Temperature 0 turns it off."""
    shaped = temperature != 1 or top_k != 0 or top_p < 1 or typical_p < 1
    return (do_sample or shaped) and temperature > 0


def finish_reason(finish: Finish, max_new_tokens: int | None) -> TgiReason:
    """TGI tests the length first, even when the last token would have ended the text anyway."""
    return "length" if finish.generated_tokens == max_new_tokens else _REASONS[finish.reason]
