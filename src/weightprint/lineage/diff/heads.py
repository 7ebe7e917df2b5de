"""Where the projections and the attention heads lie within a matrix."""

from dataclasses import dataclass

import numpy as np

from weightprint.fingerprint.model import Axis, Fingerprint
from weightprint.formats.encodings.base import Indices
from weightprint.formats.roles import role_of
from weightprint.lineage.match.links import ACROSS

INTERLEAVED = "query_key_value"
"""NeoX, BLOOM and Falcon give this name to a QKV that is stored group by group."""


@dataclass(frozen=True, slots=True)
class Section:
    projection: str
    lines: Indices
    heads: int = 0
    """How many equal heads those lines make; 0 where unknown or not attention."""


@dataclass(frozen=True, slots=True)
class Anatomy:
    heads: int
    kv_heads: int
    outputs: Axis
    """GPT-2's Conv1D layers hold their outputs in columns."""

    @classmethod
    def of(cls, model: Fingerprint) -> "Anatomy":
        fused = (t for name, t in model.tensors.items() if role_of(name).projection == "qkv")
        transposed = any(1 < tensor.rows < tensor.columns for tensor in fused)
        heads = model.hints.heads or 0
        return cls(heads, model.hints.kv_heads or heads, "columns" if transposed else "rows")

    def axis(self, projection: str) -> Axis:
        """The axis along which a projection divides into parts or heads."""
        if projection == "o":
            return ACROSS[self.outputs]
        return self.outputs if projection in ("q", "k", "v", "qkv", "gate_up") else "rows"

    def sections(self, name: str, projection: str, count: int, length: int) -> list[Section]:
        """Divide the `count` lines on that axis, each of `length` values."""
        lines = np.arange(count)
        if projection == "gate_up" and count % 2 == 0:
            return [Section("gate", lines[: count // 2]), Section("up", lines[count // 2 :])]
        if projection == "qkv":
            return self._fused(name, lines, length)
        heads = {"q": self.heads, "o": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        known = heads.get(projection, 0)
        return [Section(projection, lines, known if known and count % known == 0 else 0)]

    def _fused(self, name: str, lines: Indices, length: int) -> list[Section]:
        heads, kv_heads = self.heads, self.kv_heads
        if heads > 0 < kv_heads and len(lines) % (heads + 2 * kv_heads) == 0:
            width = len(lines) // (heads + 2 * kv_heads) * kv_heads
            groups = kv_heads if INTERLEAVED in name else 1
        elif not heads and len(lines) > length and INTERLEAVED not in name:
            width, groups = (len(lines) - length) // 2, 1
        else:
            return [Section("other", lines)]
        each = width // groups
        parts = np.split(lines.reshape(groups, -1), [-2 * each, -each], axis=1)
        counts = heads, kv_heads, kv_heads
        return [Section(p, x.ravel(), n) for p, x, n in zip("qkv", parts, counts, strict=True)]
