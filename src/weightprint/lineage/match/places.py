"""Whether linked tensors stand where a loader, which goes by names, expects them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import Role, role_of, roles_of
from weightprint.grouping import grouped

from .layouts import is_laid_out_unevenly
from .links import Link, dimensions

FUSED_ORDER = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


def is_rearranged(a: Fingerprint, b: Fingerprint, links: Sequence[Link]) -> bool:
    """Whether a name or a role that both models have holds other values, or transposed ones."""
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
        bool(displaced(by_name))
        or any(link.a.name in vacated and link.b.name in refilled for link in links)
        or _is_transposed(a, b, links, by_name, by_role)
        or is_laid_out_unevenly(links)
        or _is_fused_out_of_order(links)
        or _is_fused_out_of_order(link.swapped() for link in links)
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
