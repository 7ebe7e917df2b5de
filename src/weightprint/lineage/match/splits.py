"""Link a matrix with the parts that llama.cpp's converter deals its rows out to.

Names and sizes say where each row goes, so nothing is searched for: rows that went anywhere else
are left to the other searches, which count them as moved.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint, Lines, TensorSummary
from weightprint.formats.roles import Role, role_of, split_stack_index
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import agreement

from .links import Link, Matching, Piece, bias_name, swapped, without_strays

ALTERNATING = "even and odd"
GPT_OSS = ("gpt_oss", "gpt-oss")
"""As a config, and a GGUF file, name the architecture."""


def match_splits(matching: Matching) -> None:
    a, b = matching.a, matching.b
    for link in without_strays([*_links(a, b), *swapped(_links(b, a))]):
        matching.add(link)


def match_split_biases(matching: Matching) -> None:
    """Link the biases of split experts, which are one matrix with a column for each output."""
    a, b, links = matching.a, matching.b, matching.links
    for link in [*_biases(a, b, links), *swapped(_biases(b, a, swapped(links)))]:
        matching.add(link)


def _links(a: Fingerprint, b: Fingerprint) -> Iterator[Link]:
    """The links in which `a` has the whole matrices, and `b` the parts."""
    experts = {}
    if b.hints.architecture in GPT_OSS:
        experts = {replace(role_of(name), part=""): t for name, t in b.tensors.items()}
    for name, whole in a.tensors.items():
        if "in_proj_qkvz" in name:
            links = _linear_attention(whole, b)
        elif "kv_b" in name:
            links = _latent_attention(whole, b)
        else:
            links = _alternating(whole, experts) if experts else []
        # Loaded once, since there may be two parts for each of many heads.
        yield from _agreeing(a.rows(name), b, links) if links and not whole.is_vector else ()


def _agreeing(rows: Lines, b: Fingerprint, links: list[Link]) -> Iterator[Link]:
    for link in links:
        if link.a.index is not None and not b.tensors[link.b.name].is_vector:
            cosine, z = agreement(rows[link.a.index], link.b.load(b))
            if z > th.MATCH_Z:
                yield replace(link, cosine=cosine)


def _alternating(whole: TensorSummary, experts: dict[Role, TensorSummary]) -> list[Link]:
    """gpt-oss: the even rows of an expert's `gate_up_proj` are its gate, and the odd ones up."""
    role = replace(role_of(whole.name), part="")
    if role.projection != "gate_up" or role.expert is None:
        return []
    parts = (experts.get(replace(role, projection=part)) for part in ("gate", "up"))
    return [
        Link(
            Piece(whole.name, index=np.arange(first, whole.rows, 2), layout=ALTERNATING),
            Piece(part.name),
            "sketch",
        )
        for first, part in enumerate(parts)
        if part and (2 * part.rows, part.columns) == (whole.rows, whole.columns)
    ]


def _linear_attention(whole: TensorSummary, b: Fingerprint) -> list[Link]:
    """Qwen3-Next: q, k, v and z for each key head become all q, all k and all v, with z apart."""
    block, heads = f"blk.{role_of(whole.name).layer}", b.hints.linear_key_heads
    qkv, z = (b.tensors.get(f"{block}.{part}.weight") for part in ("attn_qkv", "attn_gate"))
    if not (qkv and z and heads) or {qkv.columns, z.columns} != {whole.columns}:
        return []
    keys = (qkv.rows - z.rows) // 2
    if keys <= 0 or keys % heads or z.rows % heads or 2 * (keys + z.rows) != whole.rows:
        return []
    by_head = np.arange(whole.rows).reshape(heads, -1)
    *cuts, gates = np.split(by_head, np.cumsum([keys, keys, z.rows]) // heads, axis=1)
    return [
        Link(Piece(whole.name, index=index, layout="by key head"), Piece(part.name), "sketch")
        for part, index in ((qkv, np.concatenate(cuts, axis=None)), (z, gates.ravel()))
        if part.rows == len(index)
    ]


def _latent_attention(whole: TensorSummary, b: Fingerprint) -> list[Link]:
    """DeepSeek: `kv_b_proj` becomes a stack of each head's keys, transposed, and one of values."""
    role = role_of(whole.name)
    if (
        role.part != "attn_kv_b"
        or role.is_bias
        or f"blk.{role.layer}.attn_kv_b.weight" in b.tensors
    ):
        return []
    links: list[Link] = []
    start = 0
    while start < whole.rows:
        head, is_value = divmod(len(links), 2)
        name = f"blk.{role.layer}.attn_{'v' if is_value else 'k'}_b.weight[{head}]"
        part = Piece(name, "rows" if is_value else "columns")
        if name not in b.tensors or part.length(b) != whole.columns:
            return []
        rows = slice(start, start := start + part.count(b))
        links.append(Link(Piece(whole.name, index=rows, layout="by head"), part, "sketch"))
    return links if start == whole.rows else []


def _biases(a: Fingerprint, b: Fingerprint, links: list[Link]) -> Iterator[Link]:
    stacks = {
        (split_stack_index(link.a.name)[0], split_stack_index(link.b.name)[0]): link.a
        for link in links
        if link.a.layout == ALTERNATING
    }
    for (whole, part), piece in stacks.items():
        x, y = a.tensors.get(f"{whole}_bias"), b.tensors.get(bias_name(part))
        outputs = piece.count(a)
        if x and y and x.rows == y.rows and x.columns == 2 * y.columns == outputs:
            yield Link(
                replace(piece, name=x.name, axis="columns"), Piece(y.name, "columns"), "name"
            )
