"""Opens, checks and downloads the adapters of --lora, and the one that MODEL may be."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from arriero.api.adapters import Adapters, AdapterSetup, check_name_is_free, naming_adapter
from arriero.api.lora.file import AdapterFile
from arriero.api.lora.loader import Found
from arriero.cli.options import ServeOptions
from arriero.engine.engine import Engine
from arriero.errors import ArrieroError, OptionError, Reason, Setting
from arriero.model.adapters.adapter import Adapter
from arriero.model.adapters.opening import StoredAdapter, open_adapter
from arriero.model.cache import Cache
from arriero.model.checkpoint import Checkpoint
from arriero.model.formats.gguf_names import is_gguf
from arriero.planning.adapters import AdapterEntry, check_entries
from arriero.planning.options import DEFAULT_LORA_RANKS, MAX_LORA_RANKS

log = logging.getLogger(__name__)


def lora_entries(options: ServeOptions) -> list[AdapterEntry]:
    """Those of --lora. No error repeats a value, as a source may be a signed URL."""
    entries = []
    for value in options.lora or ():
        name, _, source = value.partition("=")
        if not (name and source.strip()) or "://" in name:
            raise OptionError(
                Setting("lora"), " takes NAME=SOURCE; give both, as sql=org/sql-lora."
            )
        check_name_is_free(name, options.served_model_name or options.model)
        entries.append(AdapterEntry(name, *_split_revision(source)))
    check_entries(entries)
    return entries


def _split_revision(source: str) -> tuple[str, str | None]:
    """A Hub id has no @ of its own, so hf://org/name@v2 can give a revision."""
    repository, _, revision = source.partition("@")
    is_pinned = revision and source.startswith("hf://") and not is_gguf(source)
    return (repository, revision) if is_pinned else (source, None)


def total_ranks(options: ServeOptions, ranks: Sequence[int]) -> int:
    """What --max-total-lora-rank is, or defaults to. `ranks` are those of --lora."""
    default = sum(ranks) + (DEFAULT_LORA_RANKS if options.lora_file else 0)
    total = options.max_total_lora_rank or min(default, MAX_LORA_RANKS)
    if sum(ranks) > total:
        raise OptionError(
            f"The adapters' ranks sum to {sum(ranks)}, and ",
            Setting("max_total_lora_rank"),
            f" is {total}; remove an adapter"
            + (", or raise it." if total < MAX_LORA_RANKS else "."),
            reason=Reason.LIMIT_EXCEEDED,
        )
    return total


@dataclass(frozen=True)
class Downloaded:
    own: Adapter | None
    fixed: dict[str, Adapter]


class AdapterSources:
    """Making one reads only headers, and refuses whatever those show to be wrong."""

    def __init__(
        self, options: ServeOptions, base: Checkpoint, own: StoredAdapter | None, cache: Cache
    ) -> None:
        self.model_name = options.served_model_name or (own or base).name
        self._base, self._own, self._cache = base, own, cache
        self._file = AdapterFile(options.lora_file) if options.lora_file else None
        self._fixed: dict[str, StoredAdapter] = {}
        for entry in lora_entries(options):
            check_name_is_free(entry.name, self.model_name)
            with _naming(entry.name):
                self._fixed[entry.name] = self._open(entry)
        self._max_ranks = total_ranks(options, [each.rank for each in self._fixed.values()])

    def for_planning(self, options: ServeOptions) -> ServeOptions:
        """The options with all the ranks that the backend must have room for."""
        ranks = self._max_ranks + (self._own.rank if self._own else 0)
        return replace(options, max_total_lora_rank=ranks or None)

    def download(self) -> Downloaded:
        fixed = {}
        for name, stored in self._fixed.items():
            with _naming(name):
                fixed[name] = stored.load(self._base)
        if self._own:
            log.info("%s is a LoRA adapter, and is served on its base", self._own.name)
        return Downloaded(self._own.load(self._base) if self._own else None, fixed)

    def served(self, downloaded: Downloaded, engine: Engine) -> Adapters:
        name, own, fixed = self.model_name, downloaded.own, downloaded.fixed
        return Adapters(
            AdapterSetup(name, engine, self._find, self._max_ranks, own, fixed, self._file)
        )

    def _open(self, entry: AdapterEntry) -> StoredAdapter:
        stored = open_adapter(entry.source, self._cache, entry.revision)
        stored.check(self._base)
        if stored.own_chat_template(self._base):
            log.warning(
                "The adapter %s was saved with another chat template than its base's, and chats "
                "use the server's; to change that one, give --chat-template",
                entry.name,
            )
        return stored

    def _find(self, entry: AdapterEntry) -> Found:
        stored = self._open(entry)
        return Found(stored.rank, partial(stored.load, self._base))


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ArrieroError as error:
        raise naming_adapter(name, error) from error
