"""The `denied_bases` rule: whether the weights rule out that a model was made from another."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from weightprint.errors import first_few
from weightprint.lineage.rules import are_siblings
from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.lineage.tree.borrowing import find_borrowing


@dataclass(frozen=True, slots=True)
class Denial:
    measured: Ancestry
    """The family as its weights alone show it."""
    model: str
    line: Collection[str]
    """The model and all that stand above it, by the weights or by a claim."""
    parents: Sequence[str]

    def reason(self, base: str) -> str | None:
        """None if `base` is ruled out."""
        return self._as_ancestor(base) or self._as_relative(base) or self._as_ingredient(base)

    def _as_ancestor(self, base: str) -> str | None:
        original = self.measured.original(base)
        if original == self.measured.original(self.model):
            return f"{self.model} holds the same weights as {base}."
        if original in self.line or self.measured.descends(self.model, base):
            return f"{base} is an ancestor of {self.model}."
        return None

    def _as_relative(self, base: str) -> str | None:
        """A relative may be an ancestor, unless it is shown to stand aside."""
        verdict = self.measured.pair(base, self.model).verdict
        if verdict == "inconclusive":
            return f"{base} cannot be ruled out: its comparison with {self.model} is inconclusive."
        # A distant ancestor may share weights only with the models in between.
        for name in [self.model] if verdict == "related" else sorted(self.line):
            if self._are_related(base, name) and not self._is_aside(name, base):
                return f"{base} is related to {name}, and cannot be ruled out as its ancestor."
        return None

    def _as_ingredient(self, base: str) -> str | None:
        """A tree has no place for a merge with an unknown model: it may look older, or aside."""
        pair = self.measured.pair(self.model, base)
        is_its_rounding = pair.kind == "quantized" and pair.upstream == "a"
        if pair.verdict != "related" or is_its_rounding or not (fork := self._fork(base)):
            return None
        found = find_borrowing(*map(self.measured.load, (fork, self.model, base)))
        if found.copied:
            names = first_few(found.copied)
            return f"{self.model} shares tensors with {base} that {fork} lacks: {names}."
        for where, cosine in found.cosines.items():
            return (
                f"{self.model} shares the changes that {base} made to {fork}: in {where}, their "
                f"cosine is {cosine:.2f}, more than training on the same data explains."
            )
        if found.is_thinned:
            return (
                f"{self.model} holds part of the changes that {base} made to {fork}, as a TIES or "
                "DARE merge of it would."
            )
        if found.is_hidden:
            return f"{base} cannot be ruled out: the two changes to {fork} cannot be lined up."
        return None

    def _fork(self, base: str) -> str | None:
        """The nearest ancestor of both. Failing that, the model's nearest that is kin to `base`."""
        above = list(self.measured.paths(self.model))
        common = (name for name in above if self.measured.descends(base, name))
        kin = (name for name in (*above, *self.parents) if self._are_related(base, name))
        return next(common, None) or next(kin, None)

    def _are_related(self, base: str, name: str) -> bool:
        return self.measured.pair(base, name).verdict == "related"

    def _is_aside(self, name: str, base: str) -> bool:
        """Whether the weights show that `base` came later than a model, or on another branch."""
        if self.measured.descends(base, name):
            return True
        if self.measured.may_stand_for(base, name):
            return False
        fork, above = self.measured.pair(base, name).fork, self.measured.paths(name)
        # An indirect edge leaves room for the base in between.
        branches = (above[common] for common in above.keys() & self.measured.paths(base).keys())
        is_branched = any(all(edge.direct for edge in path) for path in branches)
        return is_branched or (fork is not None and are_siblings(fork))
