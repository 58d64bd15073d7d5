"""The eight RPCs, on v3's messages. v2's are a subset on the wire."""

import logging
import time

from arriero.api.metrics import FailureKind
from arriero.api.served_model import ServedModel
from arriero.api.shard.batches import Batch, BatchRegistry, Client
from arriero.api.shard.entry import Entry, empty_generation
from arriero.api.shard.proto import generate_v3_pb2 as pb
from arriero.api.shard.requests import prompt_text, to_engine_request
from arriero.errors import GenerationError, OverloadedError, RequestError

log = logging.getLogger(__name__)

HEALTH_ID = 2**64 - 1


class UnknownBatchError(RequestError):
    pass


class Servicer:
    def __init__(
        self, model: ServedModel, registry: BatchRegistry, urls: list[str], v3: bool
    ) -> None:
        self._model = model
        self._engine = model.engine
        self._registry = registry
        self._urls = urls
        self._v3 = v3

    async def health(self, _: pb.HealthRequest, client: Client) -> pb.HealthResponse:
        self._model.check_available()
        return pb.HealthResponse()

    async def service_discovery(
        self, _: pb.ServiceDiscoveryRequest, client: Client
    ) -> pb.ServiceDiscoveryResponse:
        return pb.ServiceDiscoveryResponse(urls=self._urls)

    async def info(self, _: pb.InfoRequest, client: Client) -> pb.InfoResponse:
        description = self._engine.description
        # requires_padding turns off the router's block allocator, as we manage the KV cache.
        reply = pb.InfoResponse(
            requires_padding=True, dtype=description.dtype, device_type=description.device
        )
        if self._v3:
            reply.attention_impl = description.backend
            reply.block_size = 1  # The router divides by it.
        return reply

    async def warmup(self, request: pb.WarmupRequest, client: Client) -> pb.WarmupResponse:
        """Reserves capacity for the router. The KV cache is allocated already, so nothing runs."""
        self._model.check_available()
        limits, prefill = self._model.limits, request.max_prefill_tokens
        total = request.max_total_tokens or limits.max_total_tokens
        # Without chunking, the router insists that a prompt fits its prefill budget.
        inputs = request.max_input_tokens or min(
            limits.max_input_tokens, total - 1, prefill or total
        )
        for flag, asked, ours in (
            ("--max-total-tokens", total, limits.max_total_tokens),
            ("--max-input-tokens", inputs, min(limits.max_input_tokens, total - 1)),
            ("--max-batch-prefill-tokens", prefill, self._engine.capacity.total_tokens),
        ):
            if asked > ours:
                raise RequestError(
                    f"The router's {flag} is {asked} and this shard allows {ours}; "
                    "lower it, or raise the shard's limits."
                )
        tokens, slots = self._registry.available_to(client)
        if tokens < max(total, prefill) or not slots:
            raise OverloadedError(
                f"Other clients hold this shard, leaving {tokens} tokens of KV cache; retry once "
                f"they have been quiet for {self._registry.idle_seconds:g} s, "
                "or use another replica."
            )
        self._registry.reserve(client, tokens, slots)
        samples = request.batch.requests
        client.omits_special_flag = bool(samples) and not any(r.add_special_tokens for r in samples)
        # The router counts tokens, and each sequence takes whole pages. It exits if given too few.
        page = self._engine.capacity.page_tokens
        budget = tokens - tokens % page - (slots - 1) * (page - 1)
        reply = pb.WarmupResponse(max_supported_total_tokens=max(budget, total, prefill))
        if self._v3:
            reply.max_input_tokens, reply.max_total_tokens = inputs, total
        return reply

    async def clear_cache(
        self, request: pb.ClearCacheRequest, client: Client
    ) -> pb.ClearCacheResponse:
        for batch in list(client.batches.values()):
            if not request.HasField("id") or request.id == batch.id:
                self._registry.drop(client, batch)
        return pb.ClearCacheResponse()

    async def filter_batch(
        self, request: pb.FilterBatchRequest, client: Client
    ) -> pb.FilterBatchResponse:
        """Never fails, as that would stop the router for good. An unknown batch has just ended."""
        batch = client.batches.get(request.batch_id)
        if batch is None:
            return pb.FilterBatchResponse()
        unwanted = batch.entries.keys() - set(request.request_ids)
        self._registry.drop_entries(batch, unwanted)
        return pb.FilterBatchResponse(batch=self._cached_batch(client, batch))

    async def prefill(self, request: pb.PrefillRequest, client: Client) -> pb.PrefillResponse:
        started = time.monotonic()
        self._model.check_available()
        metrics = self._model.metrics
        metrics.requests.inc(len(request.batch.requests))
        client.prefills += 1
        try:
            try:
                batch, rejected = await self._start_batch(request, client)
            except BaseException as cause:
                metrics.count_failure(_failure_kind(cause), len(request.batch.requests))
                raise
            metrics.count_failure("validation", len(rejected))
            reply = pb.PrefillResponse()
            await self._step(client, batch, reply, started)
            for request_id, error in rejected.items():
                log.warning("Request %d is refused: %s", request_id, error)
                reply.generations.append(empty_generation(request_id, self._model.tokenizer))
            return reply
        finally:
            client.prefills -= 1
            now = time.monotonic()
            for other in client.batches.values():
                other.last_used = min(now, other.last_used + now - started)

    async def decode(self, request: pb.DecodeRequest, client: Client) -> pb.DecodeResponse:
        started = time.monotonic()
        ids = list(dict.fromkeys(cached.id for cached in request.batches))
        if not ids:
            raise RequestError("Decode needs at least one batch.")
        for batch_id in ids:
            if batch_id not in client.batches:
                raise UnknownBatchError(f"Batch {batch_id} has ended, expired or never began.")
            if client.batches[batch_id].stepping:
                raise RequestError(f"Batch {batch_id} is in another call; wait for its reply.")
        batch, *others = batches = [client.batches[batch_id] for batch_id in ids]
        merged = {key: entry for each in batches for key, entry in each.entries.items()}
        if len(merged) < sum(len(each.entries) for each in batches):
            raise RequestError("These batches share a request id, so they cannot be merged.")

        self._engine.resume(entry.generation for entry in merged.values())
        batch.entries = merged
        for other in others:
            del client.batches[other.id]
        reply = pb.DecodeResponse(concat_ns=_ns(started) if others else None)
        await self._step(client, batch, reply, started)
        return reply

    async def _start_batch(
        self, request: pb.PrefillRequest, client: Client
    ) -> tuple[Batch, dict[int, RequestError]]:
        """Submits the valid requests. Returns their batch, and the errors of the others by id."""
        wanted = request.batch
        if request.HasField("cached_batch"):
            raise RequestError(
                "cached_batch is not supported: Info says support_chunking is false."
            )
        if not wanted.requests or len({r.id for r in wanted.requests}) < len(wanted.requests):
            raise RequestError("A batch needs at least one request, each with an id of its own.")
        if len(wanted.requests) > self._engine.capacity.slots:
            raise OverloadedError(
                f"The batch has {len(wanted.requests)} requests; keep the router's "
                f"--max-batch-size within {self._engine.capacity.slots}."
            )
        entries: list[Entry] = []
        rejected: dict[int, RequestError] = {}
        for each in wanted.requests:
            try:
                entries.append(await self._entry(each, client))
            except RequestError as error:
                rejected[each.id] = error
        if not entries:
            raise rejected[wanted.requests[0].id]
        batch = Batch(wanted.id, {entry.id: entry for entry in entries})

        # The router's health check ignores all budgets, and ends with its first token.
        is_probe = batch.id == HEALTH_ID and [e.request.max_new_tokens for e in entries] == [1]
        if not is_probe:
            if batch.id in client.batches:
                raise RequestError(f"Batch {batch.id} is still live; clear it or use another id.")
            self._registry.check_capacity(client, batch)
        generations = self._engine.submit(
            [entry.request for entry in entries], lambda u: entries[u.index].updates.put_nowait(u)
        )
        for entry, generation in zip(entries, generations, strict=True):
            entry.generation = generation
        if not is_probe:
            client.batches[batch.id] = batch
        return batch, rejected

    async def _entry(self, request: pb.Request, client: Client) -> Entry:
        cap, asked = self._model.limits.max_new_tokens, request.stopping_parameters.max_new_tokens
        text, seed = prompt_text(request), request.parameters.seed
        before = client.continuations.generated_before(seed, text)
        left = None if cap is None else cap - before
        add_bos = request.add_special_tokens or client.omits_special_flag or not self._v3
        allowed = min(asked, left or asked)
        ours = await to_engine_request(self._model, request, add_bos, allowed)

        def on_length(output: str, count: int) -> None:
            if cap is not None:
                client.continuations.record(seed, text + output, before + count)

        capped = ours.max_new_tokens < asked or ours.max_new_tokens == left
        return Entry(request.id, ours, self._model.tokenizer, asked, capped, on_length)

    async def _step(
        self,
        client: Client,
        batch: Batch,
        reply: pb.PrefillResponse | pb.DecodeResponse,
        started: float,
    ) -> None:
        """Waits for one update of each request. If the call fails, the batch is gone."""
        metrics = self._model.metrics
        entries = list(batch.entries.values())
        batch.stepping = True
        try:
            waited = time.monotonic()
            updates = [await entry.updates.get() for entry in entries]
            reply.forward_ns, written = _ns(waited), time.monotonic()
            errors = [update.error for update in updates if update.error]
            for error in errors:
                if len(errors) == len(updates) or not isinstance(error, GenerationError):
                    raise error
        except BaseException as cause:  # A cancelled call has lost its tokens too.
            self._registry.drop(client, batch, _failure_kind(cause))
            raise
        finally:
            batch.stepping = False

        for entry, update in zip(entries, updates, strict=True):
            if batch.entries.get(entry.id) is not entry:
                continue  # Filtered out while the step ran.
            if update.error:
                log.warning("Request %d ends early: %s", entry.id, update.error)
                metrics.count_failure("generation")
            reply.generations.append(entry.write_failure() if update.error else entry.write(update))
            if update.finish:
                metrics.count_success()
                metrics.observe_sequence(entry.request, update.finish)
            if update.finish or update.error:
                del batch.entries[entry.id]
        if cached := self._cached_batch(client, batch):
            reply.batch.CopyFrom(cached)
        reply.decode_ns, reply.total_ns = _ns(written), _ns(started)

    def _cached_batch(self, client: Client, batch: Batch) -> pb.CachedBatch | None:
        if not batch.entries:
            self._registry.drop(client, batch)
            return None
        batch.last_used = time.monotonic()
        return pb.CachedBatch(
            id=batch.id,
            request_ids=batch.entries,
            size=len(batch.entries),
            max_tokens=batch.max_tokens,
            current_tokens=len(batch.entries) if self._v3 else 0,
        )


def _failure_kind(error: BaseException) -> FailureKind:
    if not isinstance(error, Exception):  # The call was cancelled.
        return "dropped"
    if isinstance(error, OverloadedError):
        return "overloaded"
    invalid = isinstance(error, RequestError) and not isinstance(error, GenerationError)
    return "validation" if invalid else "generation"


def _ns(since: float) -> int:
    return int((time.monotonic() - since) * 1e9)
