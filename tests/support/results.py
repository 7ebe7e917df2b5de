"""Results made by hand, for the reports to show."""

import io
import random

from rich.console import Console

from weightprint.results import (
    Claim,
    Diff,
    Edge,
    Lineage,
    Model,
    Pair,
    RowChange,
    Shift,
    TensorChange,
)

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")


def shift(stack, layer, projection, drift=None, rows=100, shifted=40):
    return Shift(
        stack=stack,
        layer=layer,
        projection=projection,
        rows=rows,
        shifted=shifted,
        frequency=shifted / rows,
        confidence=rows / (rows + 1),
        drift=drift,
    )


def related(a, b, drift=0.05, **fields):
    defaults = {"kind": "modified", "similarity": 1 - drift**2 / 2, "coverage": (1.0, 1.0)}
    return Pair(a=a, b=b, verdict="related", drift=drift, **defaults | fields)


def detailed(a="base", b="tuned", *, layers=6, stacks=("",), experts=1, prefix="model", **fields):
    """A fine-tune as `compare` gives it."""
    rng = random.Random(0)
    shifts = [
        shift(stack, layer, projection, rng.uniform(0.02, 0.1))
        for stack in stacks
        for layer in range(layers)
        for projection in PROJECTIONS
    ]
    tensors = [
        TensorChange(
            a=(name := f"{prefix}.{cell.stack}layers.{cell.layer}.{expert}.{cell.projection}"),
            b=name,
            drift=cell.drift,
            rows=100,
            rows_changed=rng.randrange(100),
            stack=cell.stack,
            layer=cell.layer,
            projection=cell.projection,
            head_drift=tuple(
                rng.uniform(0.02, 0.1) for _ in range(4 * (cell.projection in "qkvo"))
            ),
        )
        for cell in shifts
        for expert in range(experts)
    ]
    defaults = {
        "upstream": "a",
        "evidence": (f"{len(tensors)} matrices match by content.", "The vocabulary grew."),
        "layer_map": tuple((layer, layer) for layer in range(layers)),
        "tensors": tuple(tensors),
        "top_rows": (RowChange(tensor=tensors[0].b, row=7, drift=0.9),),
        "top_tokens": (RowChange(tensor="embedding", row=2, drift=0.8, token="<|im_end|>"),),
        "diff": Diff(
            thresholds=(0.06,),
            layers=(*shifts, shift("", None, "embedding", 0.2)),
            projections=tuple(shift("", None, projection) for projection in PROJECTIONS),
            scaffold_layers=(1, 2, 4),
        ),
    }
    return related(a, b, **defaults | fields)


def model(name, **fields):
    defaults = {
        "id": name.encode(errors="replace").hex().ljust(32, "0")[:32],
        "source": f"/models/{name}",
        "indexed_at": "2026-01-02T03:04:05+00:00",
        "parameters": 135_000_000,
        "storage": {"BF16": 135_000_000},
    }
    return Model(name=name, shards=1, tensors=272, **defaults | fields)


def catalogue():
    """One of everything: a chain, a merge, an indirect edge, siblings, a loner, a false claim."""
    tree = (
        Edge(parent="base", child="chat", direct=True, reason="The three fit one tree."),
        Edge(parent="base", child="code", direct=True),
        Edge(parent="base", child="student", direct=False),
        Edge(parent="chat", child="chat-q4", direct=True),
        Edge(parent="chat", child="merged", direct=True, weight=0.7),
        Edge(parent="code", child="merged", direct=True, weight=0.3),
    )
    kinds = {"chat-q4": "quantized"}
    pairs = [
        related(edge.parent, edge.child, upstream="a", kind=kinds.get(edge.child, "modified"))
        for edge in tree
    ]
    pairs += [related("chat", "code", 0.07), related("left", "right", 0.2)]
    names = sorted({name for pair in pairs for name in (pair.a, pair.b)} | {"loner"})
    claims = (
        Claim(model="chat", parent="base", status="confirmed", reason="The weights agree."),
        Claim(model="loner", parent="base", status="contradicted", reason="No shared weights."),
        Claim(model="left", parent="org/absent", status="unchecked", reason="Not indexed."),
    )
    return Lineage(models=tuple(map(model, names)), pairs=tuple(pairs), tree=tree, claims=claims)


def crowd(size, family_size, children=3):
    """Families in which each model has `children` children until the family is full."""
    names = [f"org/model-{number:04}" for number in range(size)]
    tree = tuple(
        Edge(parent=names[number - place + (place - 1) // children], child=name, direct=True)
        for number, name in enumerate(names)
        if (place := number % family_size)
    )
    pairs = tuple(related(edge.parent, edge.child, upstream="a") for edge in tree)
    return Lineage(models=tuple(map(model, names)), pairs=pairs, tree=tree)


def screen(view, width=80, encoding="utf-8"):
    """What a terminal without colour shows."""
    file = io.TextIOWrapper(io.BytesIO(), encoding, newline="", write_through=True)
    Console(file=file, width=width, color_system=None).print(view)
    return file.buffer.getvalue().decode(encoding)
