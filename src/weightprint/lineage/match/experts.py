"""Find the experts that began as copies of a dense model's feed-forward matrices."""

from collections.abc import Iterator
from dataclasses import replace

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import Role, role_of
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import agreement, matrices_of

from .layers import layer_of
from .links import Link, LinkedTensors, Matching, dimensions, swapped


def match_experts(matching: Matching) -> None:
    """Where one expert copies a dense matrix, link it to the layer's other experts too."""
    links = [link for link in matching.links if link.is_renamed]
    matching.offer(_other_experts(matching.a, matching.linked_b, links))
    matching.offer(swapped(_other_experts(matching.b, matching.linked_a, swapped(links))))


def into_experts(dense: Fingerprint, links: list[Link]) -> list[Link]:
    """The links that lead to an expert, from a layer of `dense` (their end `a`) that has none."""
    found = [x for x in links if _is_expert(x.b.name) and not _is_expert(x.a.name)]
    sparse = {layer_of(name) for name in dense.tensors if _is_expert(name)} if found else ()
    return [link for link in found if layer_of(link.a.name) not in sparse]


def is_upcycled(dense: Fingerprint, links: list[Link]) -> bool:
    """Whether several experts copy the same lines of `dense`, for more than one matrix.

    A match with a single expert may mean that `dense` was extracted from the other model.
    """
    matrices = [link for link in into_experts(dense, links) if link.basis != "name"]
    copies = grouped(matrices, lambda link: (link.a.name, str(link.a.index))).values()
    return sum(len({role_of(x.b.name).expert for x in held}) > 1 for held in copies) > 1


def has_experts(model: Fingerprint) -> bool:
    return any(map(_is_expert, model.tensors))


def _is_expert(name: str) -> bool:
    return role_of(name).expert is not None


def _place(name: str) -> Role:
    return replace(role_of(name), expert=None)


def _other_experts(dense: Fingerprint, linked: LinkedTensors, links: list[Link]) -> Iterator[Link]:
    sparse, found = linked.model, [x for x in into_experts(dense, links) if x.basis == "sketch"]
    if not found:
        return
    experts = grouped(matrices_of(sparse), lambda tensor: (_place(tensor.name), dimensions(tensor)))
    for link, *_ in grouped(found, lambda x: (x.a.name, _place(x.b.name), str(x.b.index))).values():
        lines = link.a.load(dense)
        for tensor in experts[_place(link.b.name), dimensions(sparse.tensors[link.b.name])]:
            if linked.rival(piece := replace(link.b, name=tensor.name)) is None:
                cosine, z = agreement(lines, piece.load(sparse))
                if z > th.MATCH_Z:
                    yield Link(link.a, piece, "sketch", cosine)
