"""The eight RPCs, on v3's messages. v2's are a subset on the wire."""

import contextlib
import logging
import time

from arriero.api.lora.residents import Lease
from arriero.api.metrics import failure_kind
from arriero.api.served_model import ServedModel
from arriero.api.shard.batches import MAX_WAITING_REQUESTS, Batch, BatchRegistry, Client
from arriero.api.shard.entry import Entry, empty_generation
from arriero.api.shard.proto import generate_v3_pb2 as pb
from arriero.api.shard.requests import prompt_text, to_engine_request
from arriero.api.shard.stepping import Reply, Stepper, nanoseconds_since
from arriero.errors import OverloadedError, RequestError

log = logging.getLogger(__name__)

HEALTH_ID = 2**64 - 1

# Warmup holds back a part-filled page for each of this many slots. For 1,024 slots that would be a
# third of a GPU's KV cache, though so many requests rarely reach their token limits together.
_MAX_PART_PAGES = 128
# A router decodes nothing during a Prefill, so an old version's requests could not end meanwhile.
_ADAPTER_WAIT_SECONDS = 1.0
_EARLY_END = (
    "The router takes prompts of at most %d tokens, and resubmits a long answer as a prompt. So "
    "answers may end there, short of the context of %d. To avoid that, set the router's "
    "--max-input-tokens and --max-batch-prefill-tokens to %d"
)


class Servicer:
    def __init__(
        self, model: ServedModel, registry: BatchRegistry, urls: list[str], v3: bool, chunks: bool
    ) -> None:
        """`chunks` offers the router chunked prefill, so that it takes prompts of any length."""
        self._model = model
        self._engine = model.engine
        self._registry = registry
        self._urls = urls
        self._v3 = v3
        self._chunks = chunks and v3
        self._stepper = Stepper(model, registry)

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
        # But only with that allocator does the router admit a prompt beyond its prefill budget.
        reply = pb.InfoResponse(
            requires_padding=not self._chunks,
            dtype=description.dtype,
            device_type=description.device,
        )
        if self._v3:
            reply.attention_impl = description.backend
            reply.support_chunking = self._chunks
            reply.block_size = 1  # The router divides by it.
        return reply

    async def warmup(self, request: pb.WarmupRequest, client: Client) -> pb.WarmupResponse:
        """Reserves capacity for the router. The KV cache is allocated already, so nothing runs."""
        self._model.check_available()
        limits, prefill = self._model.limits, request.max_prefill_tokens
        total = request.max_total_tokens or limits.max_total_tokens
        # Without chunking, the router insists that a prompt fits its prefill budget.
        longest = total if self._chunks or not prefill else prefill
        inputs = request.max_input_tokens or min(limits.max_input_tokens, total - 1, longest)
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
        budget = tokens - tokens % page - (min(slots, _MAX_PART_PAGES) - 1) * (page - 1)
        reply = pb.WarmupResponse(max_supported_total_tokens=max(budget, total, prefill))
        if self._v3:
            reply.max_input_tokens, reply.max_total_tokens = inputs, total
            if inputs < total - 1:
                log.warning(_EARLY_END, inputs, total, total - 1)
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
        try:
            return await self._prefill(request, client)
        except BaseException:
            # A router that chunks gives up its running batch too, and does not clear that.
            if self._chunks and request.HasField("cached_batch"):
                await self.clear_cache(pb.ClearCacheRequest(id=request.cached_batch.id), client)
            raise

    async def _prefill(self, request: pb.PrefillRequest, client: Client) -> pb.PrefillResponse:
        started = time.monotonic()
        self._model.check_available()
        metrics = self._model.metrics
        metrics.requests.inc(len(request.batch.requests))
        client.prefills += 1
        try:
            try:
                with contextlib.ExitStack() as leases:
                    batch, rejected = await self._new_batch(request, client, leases)
                    leases.pop_all()  # The entries have them now.
            except BaseException as cause:
                metrics.count_failure(failure_kind(cause), len(request.batch.requests))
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
        batch, *others = [client.idle_batch(batch_id) for batch_id in ids]
        batch.add([entry for other in others for entry in other.entries.values()])
        for other in others:
            del client.batches[other.id]
        reply = pb.DecodeResponse(concat_ns=nanoseconds_since(started) if others else None)
        await self._step(client, batch, reply, started)
        return reply

    async def _new_batch(
        self, request: pb.PrefillRequest, client: Client, leases: contextlib.ExitStack
    ) -> tuple[Batch, dict[int, RequestError]]:
        """Returns the batch with the valid requests, and the errors of the others by id."""
        self._check_prefill(request)
        wanted, joins = request.batch, request.HasField("cached_batch")
        entries: list[Entry] = []
        rejected: dict[int, RequestError] = {}
        adapters, deadline = self._model.adapters, time.monotonic() + _ADAPTER_WAIT_SECONDS
        for each in wanted.requests:
            lease, name = None, adapters.adapter_name(each.adapter_id)
            try:
                lease = await adapters.lease(name, deadline - time.monotonic())
                leases.callback(lease.close)
                entries.append(await self._entry(each, client, lease))
            except RequestError as error:
                rejected[each.id] = error
                if lease:
                    lease.close()
        if not (entries or joins):
            raise rejected[wanted.requests[0].id]

        batch = client.idle_batch(request.cached_batch.id) if joins else Batch(wanted.id, {})
        # The router's health check ignores all budgets, and ends with its first token.
        if batch.id == HEALTH_ID and [e.request.max_new_tokens for e in entries] == [1]:
            self._stepper.start(entries)
            return Batch(batch.id, {entries[0].id: entries[0]}), rejected
        if not joins and batch.id in client.batches:
            raise RequestError(f"Batch {batch.id} is still live; clear it or use another id.")
        if self._chunks:
            self._registry.check_queue(client, entries)
        else:
            self._registry.check_capacity(client, entries)
            self._stepper.start(entries)
        batch.add(entries)
        client.batches[batch.id] = batch
        return batch, rejected

    def _check_prefill(self, request: pb.PrefillRequest) -> None:
        requests, slots = request.batch.requests, self._engine.capacity.slots
        if not requests or len({r.id for r in requests}) < len(requests):
            raise RequestError("A batch needs at least one request, each with an id of its own.")
        joins = request.HasField("cached_batch")
        if not self._chunks and (joins or any(r.HasField("chunk_len") for r in requests)):
            raise RequestError(
                "cached_batch and chunk_len are not supported: Info says support_chunking is false."
            )
        if len(requests) > slots + joins * MAX_WAITING_REQUESTS:
            raise OverloadedError(
                f"The batch has {len(requests)} requests; keep the router's "
                f"--max-batch-size within {slots}."
            )

    async def _entry(self, request: pb.Request, client: Client, lease: Lease) -> Entry:
        cap, asked = self._model.limits.max_new_tokens, request.stopping_parameters.max_new_tokens
        text, seed = prompt_text(request), request.parameters.seed
        before = client.continuations.generated_before(seed, text)
        left = None if cap is None else cap - before
        add_bos = request.add_special_tokens or client.omits_special_flag or not self._v3
        allowed = min(asked, left or asked)
        ours = await to_engine_request(self._model, request, add_bos, allowed, lease.id)

        def on_length(output: str, count: int) -> None:
            if cap is not None:
                client.continuations.record(seed, text + output, before + count)

        capped = ours.max_new_tokens < asked or ours.max_new_tokens == left
        entry = Entry(request.id, ours, self._model.tokenizer, asked, capped, on_length, lease)
        entry.is_chunked = request.HasField("chunk_len")  # The engine chooses the chunks' sizes.
        return entry

    async def _step(self, client: Client, batch: Batch, reply: Reply, started: float) -> None:
        await self._stepper.step(client, batch, reply)
        if cached := self._cached_batch(client, batch):
            reply.batch.CopyFrom(cached)
        reply.total_ns = nanoseconds_since(started)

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
