"""`explain`: read two related checkpoints again, and say what was done to one of them."""

from dataclasses import replace
from functools import partial

from anyio.to_thread import run_sync
from threadpoolctl import threadpool_limits

from weightprint.concurrency import map_at_once
from weightprint.errors import SourceChangedError, UsageError
from weightprint.fingerprint.model import Fingerprint
from weightprint.lineage.operations.explanation import Account, Examined, examine
from weightprint.lineage.operations.findings import from_fingerprints, line_noise
from weightprint.lineage.operations.sample import choose
from weightprint.lineage.pair.alignment import Alignment, search
from weightprint.lineage.pair.distance import Measure
from weightprint.pipeline.index.shard import ignore_bytes
from weightprint.pipeline.index.steps import Progress, index_model
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.lineage import compare_fingerprints
from weightprint.pipeline.regions import OpenModel, Region
from weightprint.pipeline.resolve import find_model, opened, resolve_all
from weightprint.results import Explanation, Model, Pair
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import names_a_pack
from weightprint.store.store import Store

from .bands import read_delta

MATRICES_AT_ONCE = 2
BYTES_A_VALUE = 24
"""Held for each value of a band: both sides as float32, and their sums as float32 and float64."""


async def explain_models(
    store: Store,
    a: str,
    b: str,
    credentials: Credentials | None = None,
    everything: bool = False,
    progress: Progress | None = None,
) -> Explanation:
    """Explain two MODEL arguments as their sources are now, and store the result with the pair."""
    specs: dict[str, str] = {}
    indexed: list[Model] = []

    async def find(model: str) -> str | IndexRequest:
        found = await find_model(store, model, credentials)
        return await run_sync(_request_for, store, found) if isinstance(found, str) else found

    async def index(request: IndexRequest) -> Model:
        indexed.append(model := await index_model(store, request, credentials, progress))
        specs[model.name] = request.source
        return model

    names = await resolve_all(store, [a, b], find, index)
    versions = [await run_sync(store.version, name) for name in names]
    for version in versions:
        if not version.current or version.model.imported:
            raise _no_weights(version.label)
    pair = await run_sync(compare_fingerprints, store, names[0], names[1])
    if pair.verdict != "related":
        reason = f"They are {pair.verdict}, so there is no change to explain."
        return Explanation(a=pair.a, b=pair.b, operations=(), evidence=(reason, *pair.evidence))
    left, right = [await run_sync(store.fingerprint, version) for version in versions]
    async with (
        opened(store, specs[names[0]], credentials) as first,
        opened(store, specs[names[1]], credentials) as second,
    ):
        sides = await OpenModel.read(first, "`explain`"), await OpenModel.read(second, "`explain`")
        reader = _Reader((left, right), sides, store, progress)
        account = await reader.account(pair, everything)
    size = reader.bytes_read + sum(model.bytes_read for model in indexed)
    forward, backward = (replace(account.towards(side), bytes_read=size) for side in ("b", "a"))
    await run_sync(store.explanations.record, versions[0], versions[1], forward, backward)
    return forward


def _request_for(store: Store, name: str) -> IndexRequest:
    """A recheck reads no weights unless the source has changed."""
    version = store.version(name)
    if not version.current or names_a_pack(version.model.source):
        raise _no_weights(name)
    return IndexRequest.recheck(store.catalogue.entry(version.model.name))


def _no_weights(name: str) -> UsageError:
    return UsageError(
        f"`explain` reads the weights, and the catalogue has only a fingerprint of {name}. "
        "Give the path or URL of its files, or use `compare`."
    )


class _Reader:
    def __init__(
        self,
        models: tuple[Fingerprint, Fingerprint],
        sides: tuple[OpenModel, OpenModel],
        store: Store,
        progress: Progress | None,
    ) -> None:
        self.models, self.sides, self.progress = models, sides, progress
        self.band_values = store.settings.memory_budget // (MATRICES_AT_ONCE * BYTES_A_VALUE)
        self.bytes_read = 0

    async def account(self, pair: Pair, everything: bool) -> Account:
        aligned = await run_sync(lambda: Alignment.complete(search(*self.models)))
        readable, others = [], []
        for measure in (each for each in aligned.measures if each.state != "equal"):
            if self._lines_up(measure):
                readable.append(measure)
            else:
                others.append(from_fingerprints(self.models[1], measure))
        chosen = readable if everything else choose(self.models[1], readable, pair)
        total = sum(self._regions(measure)[1].stored_bytes for measure in chosen)
        on_bytes = self.progress(f"explaining {pair.b}", total) if self.progress else ignore_bytes

        async def examined(measure: Measure) -> Examined:
            found = await self._examine(measure)
            on_bytes(self._regions(measure)[1].stored_bytes)
            return found

        # BLAS's own threads spin while they wait, which on busy cores is many times slower.
        with threadpool_limits(1, "blas"):
            read = await map_at_once(examined, chosen, MATRICES_AT_ONCE)
        for side in self.sides:
            await side.ensure_unchanged()
        seen = {measure.link for measure in chosen}
        unread = [measure.link for measure in readable if measure.link not in seen]
        return await run_sync(partial(Account, aligned, pair, read, others, unread))

    def _lines_up(self, measure: Measure) -> bool:
        """Whether both sides store a matrix whose values stand for each other one by one."""
        link = measure.link
        if measure.squared_distance is None or link.is_factored or link.a.signs is not link.b.signs:
            return False
        original, copy = self._regions(measure)
        return not copy.matrix.is_vector and original.shape == copy.shape

    def _regions(self, measure: Measure) -> tuple[Region, Region]:
        regions = []
        pieces = measure.link.a, measure.link.b
        for piece, model, side in zip(pieces, self.models, self.sides, strict=True):
            matrix = side.matrices.get(piece.name)
            if matrix is None or matrix.size != model.tensors[piece.name].size:
                raise SourceChangedError(f"{side.source.location} changed while it was read.")
            regions.append(Region.of(piece, matrix))
        return regions[0], regions[1]

    async def _examine(self, measure: Measure) -> Examined:
        noise = await run_sync(line_noise, *self.models, measure.link)
        sources = self.sides[0].source, self.sides[1].source
        delta, size = await read_delta(sources, self._regions(measure), noise, self.band_values)
        self.bytes_read += size
        return await run_sync(examine, *self.models, measure, delta)
