"""Pair up the tensors of two models, and name the structural changes between them."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import role_of
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.copies import drop_second_copies
from weightprint.lineage.match.experts import into_experts, is_upcycled, match_experts
from weightprint.lineage.match.factors import fold_factors
from weightprint.lineage.match.in_order import match_matrices
from weightprint.lineage.match.layers import Extras, Layer, extra_layers, layer_of, map_layers
from weightprint.lineage.match.layouts import match_layouts
from weightprint.lineage.match.links import Link, Matching, Piece, bias_name, swapped
from weightprint.lineage.match.narrowed import (
    is_narrowed_by_norms,
    is_resized,
    match_narrowed,
    selections,
)
from weightprint.lineage.match.norms import has_rescaled_norms, has_shuffled_norms, match_profiles
from weightprint.lineage.match.permuted import match_reordered
from weightprint.lineage.match.places import is_rearranged
from weightprint.lineage.match.remainder import match_the_rest
from weightprint.lineage.match.splits import match_splits
from weightprint.lineage.statistics import is_testable
from weightprint.results import Change, Side

from .distance import Measure, measure
from .moves import PairMoves
from .quantization import judge_quantization

SAMPLED = 64


def search(a: Fingerprint, b: Fingerprint) -> Matching:
    """Match matrices by content. Each search takes only what the cheaper ones left."""
    matching = Matching(a, b)
    match_layouts(matching)
    match_splits(matching)
    match_matrices(matching)
    match_reordered(matching)
    match_experts(matching)
    drop_second_copies(matching)
    match_profiles(matching)
    match_narrowed(matching)
    return matching


@dataclass(frozen=True)
class Alignment:
    """Every tensor of two related models, paired where it has a counterpart, and measured."""

    a: Fingerprint
    b: Fingerprint
    moves: PairMoves
    measures: list[Measure]
    layers: list[tuple[Layer, Layer]]
    extras_a: Extras
    extras_b: Extras
    removed: tuple[str, ...]
    added: tuple[str, ...]

    @classmethod
    def complete(cls, matching: Matching) -> "Alignment":
        """Link the tensors that `search` left over, and measure every link."""
        a, b = matching.a, matching.b
        fold_factors(matching)
        layers, matrices = map_layers(matching), list(matching.links)
        disguised = any(
            (link.basis != "sketch" and not link.is_factored)
            or link.is_reordered
            or link.is_negated
            for link in matching.links
        )
        match_the_rest(matching, layers, disguised)
        # A tensor that the other side did not read may well be there. An emptied one is not.
        skipped_a, skipped_b = ({t.name for t in x.skipped if t.unread_values} for x in (a, b))
        # Nothing shows which values of its bias a matrix kept that was cut along both axes.
        for link in filter(lambda link: is_narrowed_by_norms(a, b, link), matrices):
            bias_a, bias_b = (bias_name(x.name) for x in link.ends)
            if bias_a in a.tensors and bias_b in b.tensors:
                skipped_b.add(bias_a)
                skipped_a.add(bias_b)
        moves = PairMoves(a, b)
        measures = measure(moves, matching.links, disguised=disguised)
        return cls(
            a,
            b,
            moves,
            judge_quantization(a, b, measures, disguised=disguised),
            layers,
            extra_layers(matching.linked_a, b, matrices),
            extra_layers(matching.linked_b, a, swapped(matrices)),
            tuple(t.name for t in matching.linked_a.free() if t.name not in skipped_b),
            tuple(t.name for t in matching.linked_b.free() if t.name not in skipped_a),
        )

    @cached_property
    def links(self) -> list[Link]:
        return [measure.link for measure in self.measures]

    @cached_property
    def replaced(self) -> list[Link]:
        """Matrices that kept their name or role, but hold unrelated values: a cosine under 0.5."""
        return [
            m.link
            for m in self.measures
            if m.link.basis == "name"
            and m.state == "changed"
            and m.squared_distance is not None
            and m.squared_distance > (m.squared_norm_a + m.squared_norm_b) / 2
            and is_testable(self.b.tensors[m.link.b.name])
        ]

    @cached_property
    def coverage(self) -> tuple[float, float]:
        """The share of the values of `a`, and of `b`, that have a related counterpart."""
        replaced = set(self.replaced)
        kept = [link for link in self.links if link not in replaced]
        forwards, backwards = ((x.a, x.b) for x in kept), ((x.b, x.a) for x in kept)
        return _share(self.a, self.b, forwards), _share(self.b, self.a, backwards)

    @cached_property
    def resized_vocabulary(self) -> Link | None:
        """The link between two token tables of different heights."""
        for link in self.links:
            x, y = link.tensors(self.a, self.b)
            if link.basis == "sketch" and x.rows != y.rows and link.a.axis == link.b.axis == "rows":
                roles = {role_of(x.name).projection, role_of(y.name).projection}
                tallest = [x.rows, y.rows] == self._most_rows
                if "embedding" in roles or (tallest and roles <= {"other", "head"}):
                    return link if min(x.rows, y.rows) > th.VOCABULARY_ASPECT * x.columns else None
        return None

    @cached_property
    def _most_rows(self) -> list[int]:
        return [max(t.rows for t in model.tensors.values()) for model in (self.a, self.b)]

    @cached_property
    def narrowed(self) -> list[Link]:
        """The matrices that have fewer hidden dimensions, neurons or heads on one side."""
        links = selections(self.a, self.b, self.links)
        links += [link for link in self.links if is_narrowed_by_norms(self.a, self.b, link)]
        # Under meaningless names, two could be a token table and a head with fewer tokens.
        return links if len(links) >= th.SEVERAL else []

    @cached_property
    def upcycled(self) -> Side | None:
        """The side whose experts are copies of the other's feed-forward matrices."""
        if is_upcycled(self.a, self._renamed):
            return "b"
        return "a" if is_upcycled(self.b, swapped(self._renamed)) else None

    @cached_property
    def _renamed(self) -> list[Link]:
        return [link for link in self.links if link.is_renamed]

    @cached_property
    def rescaled(self) -> list[Measure]:
        """The matrices whose lines were rescaled, if there are at least two."""
        scaled = [m for m in self.measures if m.unscaled_distance is not None]
        # A rescaling that keeps the model's outputs takes two matrices; one alone is an edit.
        return scaled if len(scaled) > 1 else []

    @property
    def is_negated(self) -> bool:
        return any(link.is_negated for link in self.links)

    @cached_property
    def changes(self) -> tuple[Change, ...]:
        """The structural changes from `a` to `b`."""
        rotated = sum(link.basis == "rotation" for link in self.links) >= th.SEVERAL
        # To pick some lines is one change, in whatever order they were put.
        whole = (x for x in self.links if x.a.count(self.a) == x.b.count(self.b))
        is_moved = any(x.is_reordered for x in (whole if self.narrowed else self.links))
        tables = (x for x in self.narrowed if x.basis == "sketch")
        found: dict[Change, bool] = {
            "renamed": self._is_renamed(),
            "layers-dropped": bool(self.extras_a),
            "layers-added": bool(self.extras_b),
            "vocabulary-resized": self.resized_vocabulary is not None
            or any(x.a.length(self.a) != x.b.length(self.b) for x in tables),
            "permuted": is_moved or (rotated and self._hides_permutation()),
            "rotated": rotated,
            "rescaled": bool(self.rescaled)
            or self.is_negated
            or (not rotated and self._hides_rescaling()),
            "narrowed": bool(self.narrowed),
            "experts-added": self.upcycled is not None,
        }
        return tuple(change for change, seen in found.items() if seen)

    @cached_property
    def is_rearranged(self) -> bool:
        """Whether tensors were swapped or transposed, under names or roles that stayed."""
        return is_rearranged(self.a, self.b, self.links)

    def _hides_permutation(self) -> bool:
        """Whether matrices that only their names link have the same norms in another order."""
        unplaced = [
            link
            for link in self.links
            if link.basis == "name" and is_testable(self.b.tensors[link.b.name])
        ]
        return sum(has_shuffled_norms(self.a, self.b, link) for link in unplaced[:SAMPLED]) >= 2

    def _hides_rescaling(self) -> bool:
        """Whether the norms show a rescaling in matrices whose values cannot be lined up."""
        hidden = [m.link for m in self.measures if m.squared_distance is None and m.lines > 1]
        hidden = [link for link in hidden if not is_resized(self.a, self.b, link)]
        return has_rescaled_norms(self.a, self.b, hidden[:SAMPLED])

    def _is_renamed(self) -> bool:
        """Whether a tensor changed its name, other than with its layer's number or as an expert."""
        if not self._renamed:
            return False
        renumbered = set(self.layers) if self.extras_a or self.extras_b else set()

        def keeps_name(link: Link) -> bool:
            return not link.is_renamed or (
                (layer_of(link.a.name), layer_of(link.b.name)) in renumbered
                and re.sub(r"\d+", "", link.a.name) == re.sub(r"\d+", "", link.b.name)
            )

        kept = [link for link in self.links if keeps_name(link)]
        if self.upcycled:
            kept += into_experts(self.a, self.links)
            kept += swapped(into_experts(self.b, swapped(self.links)))
        kept_a, kept_b = {link.a.name for link in kept}, {link.b.name for link in kept}
        return any(x.a.name not in kept_a and x.b.name not in kept_b for x in self.links)


def _share(model: Fingerprint, other: Fingerprint, ends: Iterable[tuple[Piece, Piece]]) -> float:
    covered: Counter[str] = Counter()
    for piece, counterpart in ends:
        lines = piece.count(model) if piece.index is None else len(piece.positions(model))
        covered[piece.name] += lines * min(piece.length(model), counterpart.length(other))
        if piece.factor:
            covered[piece.factor.name] += model.tensors[piece.factor.name].size
    sizes = {name: tensor.size for name, tensor in model.tensors.items()}
    return sum(min(count, sizes[name]) for name, count in covered.items()) / sum(sizes.values())
