"""Whether linked tensors stand where a loader, which goes by names, expects them."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import Role, has_gguf_names, role_of, roles_of
from weightprint.formats.roles.names import word_set
from weightprint.grouping import grouped

from .layouts import is_laid_out_unevenly
from .links import Link, dimensions, swapped

FUSED_ORDER = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
LEGACY_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
"""`transformers` and PyTorch rename these as they load."""
BASE_MODEL_PREFIXES = {
    *word_set("model transformer backbone language_model gpt_neox"),
    *word_set("bert distilbert roberta electra deberta mpnet albert vit"),
}
"""Values of `base_model_prefix` in `transformers`. Most others equal the config's `model_type`."""


@dataclass(frozen=True, slots=True)
class Naming:
    """How the names of two models correspond for a loader, whatever the tensors hold."""

    prefixes: tuple[str, str]
    """What stands before the shared names in `a`, and in `b`. One of the two is empty."""
    is_shared: bool = False
    """Whether the two follow one scheme, so that a name which only one has is a difference."""
    only_in_a: tuple[str, ...] = ()
    only_in_b: tuple[str, ...] = ()
    foreign_prefix: str = ""
    """The prefix, if it is none that a loader adds or removes, such as `_orig_mod.`."""

    @classmethod
    def of(cls, a: Fingerprint, b: Fingerprint) -> "Naming":
        naming = cls(_prefixes(a.tensors, b.tensors))
        shared = naming.counterparts(a.tensors, b.tensors)
        # Schemes that have nothing else in common may still agree on a `norm.weight`.
        is_shared = 2 * len(shared) > len(a.tensors) or any(a.tensors[x].rows > 1 for x in shared)
        if not is_shared or has_gguf_names(a.tensors) != has_gguf_names(b.tensors):
            return naming
        lone_a = _untied(a, a.tensors.keys() - shared.keys(), b)
        lone_b = _untied(b, b.tensors.keys() - shared.values(), a)
        packed = _repacked(a, lone_a, lone_b) | _repacked(b, lone_b, lone_a)
        prefix = "".join(naming.prefixes)
        known = {*BASE_MODEL_PREFIXES, a.hints.architecture, b.hints.architecture}
        # A loader adds its prefix once, so none may stand before names that have one already.
        firsts = {name.removeprefix(naming.prefixes[0]).partition(".")[0] for name in shared}
        is_known = prefix.removesuffix(".") in known and known.isdisjoint(firsts)
        return replace(
            naming,
            is_shared=True,
            only_in_a=tuple(sorted(lone_a - packed)),
            only_in_b=tuple(sorted(lone_b - packed)),
            foreign_prefix="" if is_known else prefix,
        )

    def counterparts(self, in_a: Collection[str], in_b: Collection[str]) -> dict[str, str]:
        """Each of these names of `a` with its spelling in `b`, if it is among those."""
        of_a, of_b = self.prefixes
        spelled = {_modern(y): y for y in in_b}
        moved = {x: _modern(of_b + x.removeprefix(of_a)) for x in in_a if x.startswith(of_a)}
        found = {x: spelled[y] for x, y in moved.items() if y in spelled}
        taken = set(found.values())
        return {x: x for x in in_a if x in in_b and x not in taken} | found


def _modern(name: str) -> str:
    for old, new in LEGACY_ENDINGS.items():
        if name.endswith(old):
            return name.removesuffix(old) + new
    return name


def _prefixes(a: Collection[str], b: Collection[str]) -> tuple[str, str]:
    """The prefix, on one side, without which the most names agree."""

    def surplus(longer: Iterable[str], shorter: Collection[str]) -> Iterator[str]:
        for name in longer:
            cuts = (dot.end() for dot in re.finditer(r"\.", name))
            yield from (name[:cut] for cut in cuts if name[cut:] in shorter)

    votes = Counter({("", ""): sum(name in b for name in a)})
    votes.update((prefix, "") for prefix in surplus(a, b))
    votes.update(("", prefix) for prefix in surplus(b, a))
    return max(votes, key=votes.__getitem__)


def _untied(model: Fingerprint, names: set[str], other: Fingerprint) -> set[str]:
    """These names, without the tensors that `other` gets by tying them to one that it has."""

    def identity(name: str) -> tuple[str, str]:
        return model.tensors[name].hash, role_of(name).projection

    kept = {identity(name) for name in model.tensors.keys() - names}
    tied = {name for name, _ in other.hints.aliases}
    for name in names:
        values, projection = identity(name)
        # A token table may be saved for each stack, and a head under the name of its own class.
        is_repeated = projection in ("embedding", "head") and (values, projection) in kept
        is_head = projection == "head" and other.hints.aliases and (values, "embedding") in kept
        if is_repeated or is_head:
            tied.add(name)
    return names - tied


def _repacked(model: Fingerprint, own: set[str], others: set[str]) -> set[str]:
    """The fused or stacked tensors among `own`, with their parts among `others`.

    A converter packs a projection in every layer or in none.
    """
    kept = {role_of(name).projection for name in model.tensors.keys() - own if "[" not in name}
    by_role = grouped(others, lambda name: replace(role_of(name), part=""))
    packed = set()
    for name in own:
        role = replace(role_of(name), part="")
        projections = FUSED_ORDER.get(role.projection, ())
        layouts = [projections] if projections and role.projection not in kept else []
        layouts += [(role.projection,)] if name.endswith("]") else []
        for layout in layouts:
            parts = [by_role.get(replace(role, projection=part), []) for part in layout]
            if all(len(holders) == 1 for holders in parts):
                packed |= {name, *(holders[0] for holders in parts)}
    return packed


def is_rearranged(
    a: Fingerprint, b: Fingerprint, links: Sequence[Link], replaced: Collection[str] = ()
) -> bool:
    """Whether a name or a role that both models have holds other values, or transposed ones.

    Args:
        replaced: Names in `a` that may hold something new in `b`.
    """
    if _are_all_in_place(a, b, links):
        return False
    by_name, by_role = _same_names(a, b, links), _same_roles(a, b)
    linked = {(a.tensors[link.a.name].hash, b.tensors[link.b.name].hash) for link in links}

    def agree(x: str, y: str) -> bool:
        return x == y or (x, y) in linked

    def displaced(places: Mapping[str, str]) -> dict[str, str]:
        return {x: y for x, y in places.items() if not agree(a.tensors[x].hash, b.tensors[y].hash)}

    # A role is only a guess from a name, so it takes a tensor that moved from one into another.
    vacated = displaced(by_role)
    refilled = set(vacated.values())
    return (
        any(name not in replaced for name in displaced(by_name))
        or any(link.a.name in vacated and link.b.name in refilled for link in links)
        or _is_transposed(a, b, links, by_name, by_role)
        or is_laid_out_unevenly(links)
        or _is_fused_out_of_order(links)
        or _is_fused_out_of_order(swapped(links))
    )


def _are_all_in_place(a: Fingerprint, b: Fingerprint, links: Sequence[Link]) -> bool:
    """The usual case, which needs no roles: each tensor is linked whole with its namesake."""
    names = {link.a.name for link in links}
    return len(names) == len(a.tensors) == len(b.tensors) and all(
        link.is_plain
        and (link.a.name, link.a.axis) == (link.b.name, link.b.axis)
        and dimensions(a.tensors[link.a.name]) == dimensions(b.tensors[link.b.name])
        for link in links
    )


def _same_names(a: Fingerprint, b: Fingerprint, links: Sequence[Link]) -> dict[str, str]:
    """The names of `a` that `b` has too, perhaps with or without a prefix such as `model.`."""
    prefixes = Counter(
        (x.removesuffix(shorter), y.removesuffix(shorter))
        for x, y in ((link.a.name, link.b.name) for link in links)
        if f".{max(x, y, key=len)}".endswith(f".{(shorter := min(y, x, key=len))}")
    )
    in_a, in_b = max(prefixes, key=prefixes.__getitem__, default=("", ""))
    respelled = {x: in_b + x.removeprefix(in_a) for x in a.tensors if x.startswith(in_a)}
    kept = {x: x for x in a.tensors if x in b.tensors}
    return kept | {x: y for x, y in respelled.items() if y in b.tensors}


def _same_roles(a: Fingerprint, b: Fingerprint) -> dict[str, str]:
    """The tensors of one shape that alone hold a role in each model."""

    def sole_holders(model: Fingerprint) -> dict[Hashable, str]:
        roles = roles_of(model.tensors)
        holders = grouped(roles, lambda name: (roles[name], dimensions(model.tensors[name])))
        return {place: names[0] for place, names in holders.items() if len(names) == 1}

    in_b = sole_holders(b)
    return {x: in_b[place] for place, x in sole_holders(a).items() if place in in_b}


def _is_transposed(
    a: Fingerprint,
    b: Fingerprint,
    links: Sequence[Link],
    by_name: Mapping[str, str],
    by_role: Mapping[str, str],
) -> bool:
    """Whether matrices were turned in their places, other than by a change of layout.

    Converters and quantizers may store [in, out] as [out, in]. They do so to several matrices,
    alike in every layer, and never to the square ones alone.
    """
    whole = [link for link in links if link.is_plain and not b.tensors[link.b.name].is_vector]
    turned = [link for link in links if link.a.axis != link.b.axis]
    turned = [link for link in turned if not b.tensors[link.b.name].is_vector]
    if not any(x.b.name in (by_name.get(x.a.name), by_role.get(x.a.name)) for x in turned):
        return False

    def part(link: Link) -> tuple[Role, tuple[int, int]]:
        role = replace(role_of(link.b.name), layer=None, expert=None)
        return role, dimensions(a.tensors[link.a.name])

    parts = set(map(part, turned))
    is_uneven = any(part(link) in parts for link in whole if link.a.axis == link.b.axis)
    return is_uneven or len(turned) == 1 or all(rows == columns for _, (rows, columns) in parts)


def _is_fused_out_of_order(links: Iterable[Link]) -> bool:
    """Whether a fused tensor of `a` holds the parts that `b` keeps apart in another order."""
    parts = []
    for link in links:
        index = link.a.index
        if isinstance(index, np.ndarray) and not link.a.layout:
            # Lines that were picked from all over a fused tensor are in no known order.
            if role_of(link.a.name).projection in FUSED_ORDER and (np.diff(index) != 1).any():
                return True
            index = slice(int(index[0]), None)
        if isinstance(index, slice):
            parts.append((link.a.name, index.start or 0, role_of(link.b.name).projection))
    for name, group in grouped(sorted(parts), lambda part: part[0]).items():
        order = FUSED_ORDER.get(role_of(name).projection, ())
        ranks = [order.index(projection) for *_, projection in group if projection in order]
        if ranks != sorted(ranks):
            return True
    return False
