"""Screen a catalogue: a few kilobytes a model decide whom to compare in full."""

import math
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Fingerprint, Lines, TensorSummary
from weightprint.fingerprint.projection import BINS, fold, signs
from weightprint.formats.encodings.base import Floats
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.in_order import SIMHASH_BITS
from weightprint.lineage.match.links import AXES, Piece, dimensions, load_each, spread
from weightprint.lineage.match.narrowed import hidden_lines
from weightprint.lineage.statistics import directions, gram, matrices_of, norm_profile, unit

K = TypeVar("K")

CODE = np.dtype([("key", "<u4"), ("free", "<u4"), ("bits", "<u8", 4)])
"""256 bits, comparable only under one key (a kind and dimensions); `free` of them independent."""
LOCATOR = np.dtype(("<f4", 64 * BINS))
STORED_TENSORS = 32
STORED_INVARIANTS = 8
STORED_DIMENSIONS = 24
ASKED_TENSORS = 512
GRAM_LINES = 1 << 18
"""The largest vocabulary. A longer table is screened by its first lines, to bound memory."""
NEAREST = 50
"""How many relatives a new model is compared with."""
BY_SCORE = 12
"""How many of the `NEAREST` are picked by their codes' score, and not by the locator's distance.

The codes still match after rows are permuted or rescaled, which moves the locator far away.
"""
BATCH = 512


def signature(model: Fingerprint) -> bytes:
    """What the catalogue keeps for the screen. Its layout belongs to `LINEAGE_VERSION`."""
    tensors = spread(matrices_of(model), STORED_TENSORS)
    codes = [
        *map(_simhash, tensors),
        *_leads(model, [Piece(tensor.name, axis) for tensor in tensors for axis in AXES]),
        *_invariants(model, tensors[:STORED_INVARIANTS]),
        *_dimensions(model, STORED_DIMENSIONS),
    ]
    return _locator(model).astype("<f4").tobytes() + b"".join(codes)


def shortlist(model: Fingerprint, catalogue: Iterable[tuple[K, bytes]]) -> list[K]:
    """The catalogued models that may share weights with this one; of many, the nearest."""
    entries = iter(catalogue)
    if (first := next(entries, None)) is None:
        return []
    matrices = matrices_of(model)
    asked = spread(matrices, ASKED_TENSORS)
    codes = [
        *map(_simhash, matrices),
        *_leads(model, [Piece(tensor.name) for tensor in asked]),
        *_invariants(model, asked[: 8 * STORED_INVARIANTS]),
        *_dimensions(model, 4 * STORED_DIMENSIONS),
    ]
    locator = _locator(model).astype(np.float64)
    passed = [
        (float(np.square(np.frombuffer(stored, "<f4", len(locator)) - locator).sum()), score, key)
        for key, score, stored in screen(codes, chain([first], entries))
    ]
    passed.sort(key=lambda entry: entry[0])
    near, far = passed[: NEAREST - BY_SCORE], passed[NEAREST - BY_SCORE :]
    far.sort(key=lambda entry: -entry[1])
    return [key for *_, key in near + far[:BY_SCORE]]


def screen(
    codes: Sequence[bytes], catalogue: Iterable[tuple[K, bytes]]
) -> Iterator[tuple[K, float, bytes]]:
    """The signatures that agree with these codes beyond chance, each with its score."""
    asked = np.frombuffer(b"".join(codes), CODE)
    by_key = {key: asked[asked["key"] == key] for key in np.unique(asked["key"])}
    entries = iter(catalogue)
    while batch := list(islice(entries, BATCH)):
        stored = [blob[LOCATOR.itemsize :] for _, blob in batch]
        known = np.frombuffer(b"".join(stored), CODE)
        surprise = np.zeros(len(known))
        for key, alike in by_key.items():
            places = np.flatnonzero(known["key"] == key)
            surprise[places] = _surprise(alike["bits"], known["bits"][places], alike["free"][0])
        owners = np.repeat(np.arange(len(batch)), [len(codes) // CODE.itemsize for codes in stored])
        scores = np.bincount(owners, surprise, len(batch))
        for (name, blob), score in zip(batch, scores.tolist(), strict=True):
            # A model without a matrix has no codes; only its locator can find a copy.
            if score > th.PASS_SCORE or not (codes or blob[LOCATOR.itemsize :]):
                yield name, score, blob


def _surprise(
    asked: NDArray[np.uint64], known: NDArray[np.uint64], free: int
) -> NDArray[np.float64]:
    """For each known code, −ln p that any asked one comes so close by chance.

    With the normal tail and Bonferroni's correction, that is about z²/2 − ln(asked) − 1.5.
    """
    least = np.full(len(known), SIMHASH_BITS)
    step = max((1 << 18) // max(len(known), 1), 1)
    for start in range(0, len(asked), step):
        block = asked[start : start + step]
        distances = np.zeros((len(block), len(known)), np.uint16)
        for word in range(known.shape[1]):
            distances += np.bitwise_count(block[:, word, None] ^ known[:, word])
        least = np.minimum(least, distances.min(axis=0))
    z = np.maximum(1 - 2 * least / SIMHASH_BITS, 0) * math.sqrt(free)
    surprise: NDArray[np.float64] = np.maximum(z**2 / 2 - math.log(len(asked)) - 1.5, 0)
    return surprise


def _code(kind: str, sizes: tuple[int, int], free: int, bits: bytes) -> bytes:
    return struct.pack("<II", zlib.crc32(repr((kind, sizes)).encode()), free) + bits


def _signs(kind: str, dimension: int, values: Floats, freedom: float = 1) -> bytes:
    """A code from the signs of up to 256 values, repeated to fill it."""
    bits = np.packbits(np.resize(values.ravel() > 0, SIMHASH_BITS)).tobytes()
    return _code(kind, (dimension, values.size), int(freedom * values.size), bits)


def _simhash(tensor: TensorSummary) -> bytes:
    free = min(tensor.rows, BINS) * min(tensor.columns, BINS)
    return _code("digest", dimensions(tensor), free, bytes.fromhex(tensor.simhash))


def lead(lines: Lines, length: int) -> bytes:
    """A code of a matrix's first lines, which transposing, fusing and resizing all keep."""
    cells = directions(lines[:BINS])
    return _signs("lead", length, cells - cells.mean(axis=0))


def _leads(model: Fingerprint, pieces: list[Piece]) -> Iterator[bytes]:
    return map(lead, load_each(model, pieces, BINS), (piece.length(model) for piece in pieces))


def _invariants(model: Fingerprint, tensors: list[TensorSummary]) -> Iterator[bytes]:
    """SimHashes that survive permuting, negating or rotating one axis of a matrix.

    They hash that axis's Gram matrix, and the norms along the other.
    """
    for tensor in tensors:
        pieces = [Piece(tensor.name, axis) for axis in AXES]
        axes = load_each(model, pieces, GRAM_LINES)
        for piece, lines, across in zip(pieces, axes, axes[::-1], strict=True):
            pattern = gram(lines.sketches)
            norms = across.norms[: SIMHASH_BITS - len(pattern)]
            values = np.concatenate([pattern, norm_profile(norms)])
            yield _signs("invariant", piece.count(model), values, th.INVARIANT_FREEDOM)


def _dimensions(model: Fingerprint, count: int) -> Iterator[bytes]:
    """SimHashes of single columns of the token table, which narrowing leaves whole.

    Those with the largest first bin are taken, so that two models take the same ones among those
    that both have (consistent sampling). The other bins make the code.
    """
    if not (piece := hidden_lines(model)) or piece.length(model) < BINS:
        return
    cells = directions(piece.load(model))
    # A column's mean adds a multiple of this to its sketch, in strangers too.
    constant = unit(fold(np.ones((piece.length(model), 1), np.float32)).T)
    cells = unit(cells - cells @ constant.T @ constant)
    planes = signs((BINS - 1) * SIMHASH_BITS).reshape(BINS - 1, -1)
    for line in cells[np.argsort(-cells[:, 0], kind="stable")[:count]]:
        if line.any():
            bits = np.packbits(line[1:] @ planes > 0).tobytes()
            yield _code("dimension", (0, 0), th.DIMENSION_FREEDOM, bits)


def _locator(model: Fingerprint) -> Floats:
    """A linear sketch of the model: between fine-tunes of one layout, it keeps distances."""
    locator, most = np.zeros(LOCATOR.shape), np.finfo(np.float32).max
    tensors = spread(matrices_of(model) or model.tensors.values(), ASKED_TENSORS // 4)
    pieces = [Piece(tensor.name) for tensor in tensors if not tensor.is_vector]
    rows = iter(load_each(model, pieces, len(locator) // BINS))
    for tensor in tensors:
        if tensor.is_vector:
            cells = model.values(tensor.name)[: len(locator)]
        else:
            cells = next(rows).sketches.ravel()
        locator[: len(cells)] += cells
    return np.clip(locator, -most, most).astype(np.float32)
