"""The real server and a real tokenizer, in this process, over the scripted backend."""

import contextlib
import re
import threading
from dataclasses import dataclass
from functools import cache

import numpy as np
import openai

from arriero.api.adapters import Adapters, AdapterSetup
from arriero.api.limits import Limits
from arriero.api.lora.file import AdapterFile
from arriero.api.lora.loader import Found
from arriero.api.served_model import ServedModel
from arriero.backends.contract import Capacity
from arriero.backends.scripted import ScriptedBackend
from arriero.engine.engine import Engine
from arriero.errors import ModelError, Reason
from arriero.model.cache import Cache
from arriero.model.checkpoint import open_checkpoint
from arriero.model.tokenizer.chat_template import ChatTemplate
from arriero.net.api_keys import ApiKeys
from arriero.planning.adapters import AdapterEntry, encode_entries
from tests.support.in_process import InProcessServer
from tests.support.process import wait_until


@cache
def text_tools(folder):
    """A checkpoint's tokenizer and chat templates."""
    files = open_checkpoint(str(folder), Cache()).tokenizer_files()
    return files.tokenizer(), files.chat_templates()


def counting(tokens):
    """Never an end token. Each token depends on all before it, so wrong KV changes the output."""
    return 1000 + hash(tuple(tokens)) % 20000


def noisy(size):
    """Like `counting`, with a broad distribution to sample from."""

    def script(tokens):
        logits = np.full(size, -np.inf, np.float32)
        logits[1000:1600] = np.random.default_rng(counting(tokens)).normal(0, 2, 600)
        return logits

    return script


def continuation(script, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(script(tokens))
    return tokens[len(prompt) :]


class Gate:
    """Wraps a script, and lets a test hold the engine in mid-step."""

    def __init__(self, script=counting):
        self.open = threading.Event()
        self.reached = threading.Event()
        self._script = script

    def __call__(self, tokens):
        self.reached.set()
        assert self.open.wait(120)
        return self._script(tokens)


@dataclass(frozen=True)
class ScriptedAdapter:
    """Says what `counting` says, shifted by a number of its own, unless it has a `script`."""

    identity: str
    rank: int = 4
    revision: str | None = None
    script: object = None

    def __call__(self, tokens):
        if self.script:
            return self.script(tokens)
        return counting([*self.identity.encode(), *tokens])


class ScriptedServer(InProcessServer):
    def __init__(
        self,
        folder,
        script=counting,
        *,
        slots=8,
        context=1024,
        pool=4096,
        step_tokens=64,
        page=1,
        capacity=None,
        template=None,
        engine=None,
        limits=None,
        settings=None,
        api_key=None,
        adapters=None,
        own_adapter=None,
        lora_file=None,
        sources=None,
        lora_ranks=32,
        **model,
    ):
        """`adapters` has a `ScriptedAdapter` for each name, as --lora.

        `lora_file` is the path of a list, whose sources are the keys of `sources`. Each value
        there is a `ScriptedAdapter`, or a function that gives the `Found` for an entry.
        """
        has_adapters = bool(adapters or own_adapter or lora_file)
        ranks = has_adapters * lora_ranks + (own_adapter.rank if own_adapter else 0)
        self.tokenizer, templates = text_tools(folder)
        capacity = Capacity(
            slots, context, pool, step_tokens, 32, page, lora_ranks=ranks, **capacity or {}
        )
        self.backend = ScriptedBackend(script, self.tokenizer.size, capacity)
        self.engine = Engine(self.backend, self.tokenizer, **(engine or {}))
        self.sources, self.lora_file = dict(sources or {}), lora_file
        if has_adapters:
            fixed = {name: self.with_script(each) for name, each in (adapters or {}).items()}
            own = own_adapter and self.with_script(own_adapter)
            file = lora_file and AdapterFile(lora_file)
            setup = AdapterSetup("scripted", self.engine, self._find, lora_ranks, own, fixed, file)
            model["adapters"] = Adapters(setup)
        served = ServedModel(
            "scripted",
            self.engine,
            self.tokenizer,
            ChatTemplate(templates if template is None else template, self.tokenizer),
            Limits(
                **{"max_input_tokens": context - 1, "max_total_tokens": context} | (limits or {})
            ),
            **({"api_keys": api_key and ApiKeys((api_key,))} | model),
        )
        super().__init__(served, settings)
        self.prompts = []
        """The prompts that the script from `say` has answered, as token ids."""

    def with_script(self, adapter):
        """The backend refuses an adapter that has not been through here."""
        self.backend.adapter_scripts[adapter.identity] = adapter
        return adapter

    def _find(self, entry):
        source = self.sources.get(entry.source)
        if isinstance(source, ScriptedAdapter):
            return Found(source.rank, lambda: self.with_script(source))
        if source is None:
            raise ModelError(f"{entry.source} does not exist.", reason=Reason.MODEL_NOT_FOUND)
        return source(entry)

    def list_adapters(self, *entries):
        """Rewrites `lora_file`. Each entry is the arguments of an `AdapterEntry`."""
        self.lora_file.write_text(encode_entries(AdapterEntry(*entry) for entry in entries))

    def say(self, reply, end=None):
        """Makes the model answer every prompt with `reply` (text or token ids) and an end token."""
        ids = self.tokenizer.vocabulary.encode(reply) if isinstance(reply, str) else reply
        ids = [*ids, self.tokenizer.eos_id if end is None else end]

        def script(tokens):
            sent = next(n for n in range(len(ids) - 1, -1, -1) if not n or tokens[-n:] == ids[:n])
            if not sent:
                self.prompts.append(tokens)
            return ids[sent]

        self.backend.script = script

    def metric(self, name):
        text = self.http.get("/metrics").text
        return float(re.search(rf"^{re.escape(name)}(?:{{[^}}]*}})? (\S+)$", text, re.M)[1])

    def wait_until_idle(self):
        def idle():
            stats = self.engine.stats
            return not (
                self.engine.in_flight or stats.held_tokens or stats.running or stats.waiting
            )

        wait_until(idle)

    @contextlib.contextmanager
    def frozen(self):
        """Blocks the event loop, so that everything sent meanwhile arrives at once."""
        held, free = threading.Event(), threading.Event()
        self._loop.call_soon_threadsafe(lambda: (held.set(), free.wait(60)))
        assert held.wait(60)
        try:
            yield
        finally:
            free.set()

    def __enter__(self):
        super().__enter__()
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        return self

    def __exit__(self, *_):
        self.openai.close()
        if isinstance(self.backend.script, Gate):
            self.backend.script.open.set()
        super().__exit__()
