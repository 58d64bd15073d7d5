"""Opens, checks and loads the model of --draft-model."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace

from gguf.constants import TokenType

from arriero.backends.llamacpp.entrypoint import gguf_tokenizer
from arriero.backends.loading import LoadRequest, entrypoint_of
from arriero.cli.options import ServeOptions
from arriero.engine.spec_decode.draft_runner import DraftModel
from arriero.errors import ArrieroError, ModelError, Setting
from arriero.model.adapters.opening import open_model
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint, load_tokenizer
from arriero.model.facts import facts_if_converted, read_facts
from arriero.model.formats.gguf_checkpoint import GgufCheckpoint
from arriero.model.loadable import check_loadable
from arriero.planning.draft import SAME_VOCABULARY, with_draft
from arriero.planning.plan import Plan

log = logging.getLogger(__name__)

# These backend options are about the machine. The others are about the target's weights and KV.
_SHARED_OPTIONS = ("n_threads_batch", "split_mode", "numa", "disable_mmap", "use_mlock")


def plan_draft(
    model: str, options: ServeOptions, target: Checkpoint, plan: Plan, cache: Cache
) -> tuple[Checkpoint, Plan]:
    """The draft's checkpoint, and the target's plan with the draft's. Downloads no weights."""
    with _naming_the_draft():
        draft, adapter = open_model(model, cache, options.draft_revision)
        if adapter and adapter.files is not draft.files:
            raise ModelError(
                f"{adapter.files.label} is a LoRA adapter; name a whole model, such as its base."
            )
        if adapter:
            log.warning("The draft model runs without the LoRA adapter that is beside its weights")
        check_loadable(draft, "generate", options.trust_remote_code)
        # As for the target, a cached conversion serves without its safetensors.
        converts = plan.backend.runs_gguf and plan.support.default_weight_type
        facts = (facts_if_converted(draft, cache) if converts else None) or read_facts(draft)
    plan = with_draft(plan, facts)
    with _naming_the_draft():
        theirs = _ordinary_tokens(draft)
    for token, text in _ordinary_tokens(target).items():
        if theirs.get(token, text) != text:
            raise ModelError(
                "The vocabulary of ",
                Setting("draft_model"),
                f" is not the model's, as token {token} is {theirs[token]!r} and not {text!r}; "
                f"{SAME_VOCABULARY}.",
            )
    return draft, plan


def load_draft(checkpoint: Checkpoint, plan: Plan, target: LoadRequest) -> DraftModel:
    log.info("Loading the draft model first, on the %s backend", plan.backend.name)
    options = {name: getattr(ServeOptions, name) for name in plan.backend.options}
    own = {name: target.options[name] for name in _SHARED_OPTIONS if name in target.options}
    own["host_cache_tokens"] = 0  # The plan has no memory for it.
    request = replace(
        target,
        checkpoint=checkpoint,
        options={name: own.get(name, default) for name, default in options.items()},
        load_tokenizer=lambda: load_tokenizer(checkpoint, lambda: gguf_tokenizer(checkpoint)),
    )
    with _naming_the_draft():
        loaded = entrypoint_of(plan.backend).load(plan, request)
    log.info("The draft model is loaded; loading the model")
    return DraftModel(loaded.backend, loaded.tokenizer.size)


def _ordinary_tokens(checkpoint: Checkpoint) -> dict[int, str]:
    """Special and added tokens are left out, as models of one family name them differently."""
    if isinstance(checkpoint, GgufCheckpoint):
        texts = checkpoint.metadata.get("tokenizer.ggml.tokens") or []
        kinds = checkpoint.metadata.get("tokenizer.ggml.token_type") or []
        others = {token for token, kind in enumerate(kinds) if kind != TokenType.NORMAL}
        return {token: text for token, text in enumerate(texts) if token not in others}
    tokenizer = checkpoint.tokenizer_files().fast
    added = tokenizer.get_added_tokens_decoder()
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    return dict(sorted((token, text) for text, token in vocabulary.items() if token not in added))


@contextlib.contextmanager
def _naming_the_draft() -> Iterator[None]:
    """Or the user would take the error to be about the target."""
    try:
        yield
    except ArrieroError as error:
        parts = [Setting("draft_revision") if p == Setting("revision") else p for p in error.parts]
        raise ModelError(Setting("draft_model"), ": ", *parts, reason=error.reason) from error
