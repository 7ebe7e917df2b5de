"""Pair the tensors that content alone cannot: vectors, narrow matrices, and replaced ones.

None of these links is evidence of kinship. They only complete the list of what changed.
"""

from dataclasses import replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint, TensorSummary
from weightprint.formats.encodings.base import Floats
from weightprint.formats.roles import Role, role_of, roles_of
from weightprint.grouping import grouped, shared_groups
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import is_constant, is_testable, unit

from .layers import Layer, layer_of
from .links import (
    SEARCH_LIMIT,
    Link,
    LinkedTensors,
    Matching,
    Piece,
    bias_name,
    dimensions,
    swapped,
)
from .narrowed import known_orders
from .splits import match_split_biases


def match_the_rest(matching: Matching, layers: list[tuple[Layer, Layer]], disguised: bool) -> None:
    """Link the free tensors: by their matrix, by name or role, by hash, and then by values."""
    matrices = list(matching.links)
    agreeing = sum(
        role_of(link.a.name).projection == role_of(link.b.name).projection for link in matrices
    )
    match_split_biases(matching)
    _match_biases(matching)
    if 2 * agreeing >= len(matrices):
        _match_by_name(matching, layers)
    for left, right in shared_groups(*matching.free(), key=lambda tensor: tensor.hash):
        for x, y in zip(left, right, strict=False):
            matching.add(Link.whole(x, y, "name"))
    # Where the matrices kept their names, a vector under a new name is a new vector.
    if 2 * sum(link.is_renamed for link in matrices) >= len(matrices):
        _match_by_values(matching, disguised)
    _match_tied(matching)


def _match_biases(matching: Matching) -> None:
    """Link the biases of matrices that were cut or reordered, in the same way as their lines."""
    for link in list(matching.links):
        if link.basis == "sketch" and not link.is_plain:
            left, right = _bias(matching.a, link.a), _bias(matching.b, link.b)
            if left and right:
                matching.add(Link(left, right, "name"))


def _bias(model: Fingerprint, piece: Piece) -> Piece | None:
    bias = model.tensors.get(bias_name(piece.name))
    if not bias or dimensions(bias) != (1, piece.count(model)):
        return None
    tensor = model.tensors[piece.name]
    # Both axes of a square matrix fit the bias, which nearly always runs along the rows.
    if tensor.rows == tensor.columns and piece.axis == "columns":
        return None
    return replace(piece, name=bias.name, axis="columns")


def _match_by_name(matching: Matching, layers: list[tuple[Layer, Layer]]) -> None:
    a, b = matching.a, matching.b
    sources = grouped(layers, key=lambda ends: ends[1])
    mapped_a = {left for left, _ in layers}
    roles_b = roles_of(b.tensors)
    parts = {roles_b[tensor.name].part for tensor in matching.linked_b.free()}
    wanted = (entry for entry in roles_of(a.tensors).items() if entry[1].part in parts)
    by_role = grouped(wanted, key=lambda entry: entry[1])
    orders = known_orders(matching)

    def namesake(role: Role, name: str) -> TensorSummary | None:
        holders = by_role.get(role, [])
        return a.tensors.get(holders[0][0] if len(holders) == 1 else name)

    for tensor in matching.linked_b.free():
        role, layer = roles_b[tensor.name], layer_of(tensor.name)
        # Each copy of a repeated layer links its vectors to the one original layer.
        if layer and layer in sources:
            for source, _ in sources[layer]:
                moved = replace(role, stack=source[0], layer=source[1])
                if x := namesake(moved, tensor.name if source == layer else ""):
                    _link_namesakes(matching, x, tensor, orders)
        elif layer not in mapped_a:
            x = namesake(role, tensor.name)
            if x and x.name not in matching.linked_a:
                _link_namesakes(matching, x, tensor, orders)


def _link_namesakes(
    matching: Matching, x: TensorSummary, y: TensorSummary, orders: dict[tuple[int, int], Link]
) -> None:
    if dimensions(x) == dimensions(y):
        matching.add(Link.whole(x, y, "name", 0.0))
    elif x.is_vector and y.is_vector and (known := orders.get((x.columns, y.columns))):
        left, right = (
            Piece(x.name, "columns", known.a.index),
            Piece(y.name, "columns", known.b.index),
        )
        ends = (left, matching.a), (right, matching.b)
        u, v = unit(np.stack([model.values(p.name)[p.positions(model)] for p, model in ends]))
        # The heads of a layer may be as many lines as the hidden axis, yet other ones were kept.
        if u @ v > th.ALIKE:
            matching.add(Link(left, right, "name", 0.0))
    elif x.is_vector and y.is_vector and role_of(y.name).projection == "head":
        common = slice(min(x.columns, y.columns))
        left, right = Piece(x.name, "columns", common), Piece(y.name, "columns", common)
        cuts = (link.a.index for link in matching.links if link.basis == "sketch")
        if any(isinstance(cut, slice) and cut == common for cut in cuts):
            matching.add(Link(left, right, "name", 0.0))


def _flat(model: Fingerprint, tensor: TensorSummary, disguised: bool) -> Floats:
    if not tensor.is_vector:
        return model.rows(tensor.name).sketches.ravel()
    values = model.values(tensor.name)
    return np.sort(np.abs(values)) if disguised else values


def _match_by_values(matching: Matching, disguised: bool) -> None:
    small_a, small_b = ([t for t in free if not is_testable(t)] for free in matching.free())
    for left, right in shared_groups(small_a, small_b, dimensions):
        if left[0].size < th.MIN_LINES or max(len(left), len(right)) > SEARCH_LIMIT:
            continue
        xs = np.stack([_flat(matching.a, tensor, disguised) for tensor in left])
        ys = np.stack([_flat(matching.b, tensor, disguised) for tensor in right])
        cosines = unit(xs) @ unit(ys).T
        x64, y64 = xs.astype(np.float64), ys.astype(np.float64)
        squared_distances = (x64**2).sum(axis=1)[:, None] + (y64**2).sum(axis=1) - 2 * x64 @ y64.T
        rows, columns = np.nonzero(cosines > th.ALIKE)
        order = np.argsort(squared_distances[rows, columns], kind="stable")
        for i, j in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
            if matching.is_free(left[i].name, right[j].name):
                matching.add(Link.whole(left[i], right[j], "name", 0.0))


def _match_tied(matching: Matching) -> None:
    """Where only one model stores a tied head, link it to the other's embedding."""
    if not any(matching.free()):
        return
    for twin, link in _twins(matching.linked_a, matching.links):
        matching.add(replace(link, a=replace(link.a, name=twin)))
    for twin, link in _twins(matching.linked_b, swapped(matching.links)):
        matching.add(replace(link, a=replace(link.a, name=twin)).swapped())


def _twins(linked: LinkedTensors, links: list[Link]) -> list[tuple[str, Link]]:
    """The free tensors outside any layer that equal a linked one, each with that one's link."""
    by_hash = {linked.model.tensors[link.a.name].hash: link for link in links}
    return [
        (tensor.name, by_hash[tensor.hash])
        for tensor in linked.free()
        if tensor.hash in by_hash and not is_constant(tensor) and layer_of(tensor.name) is None
    ]
