"""Lineages with training runs, declared edges and operations, for the pages to show."""

from dataclasses import replace
from itertools import pairwise

from tests.support.results import catalogue, model, related
from weightprint.results import Edge, Lineage, Operation

STEPS = (60, 120, 180, 240, 300, 360)
CHECKPOINTS = [f"sft/checkpoint-{step}" for step in STEPS]
LORA = Operation(
    type="low-rank", tensors=("layers.0.q",), rank=8, drift=0.04, evidence="8 values stand out."
)


def training_run():
    """A base and six checkpoints. Drift is the root of the steps between two, over 200."""
    steps = {"base": 0} | dict(zip(CHECKPOINTS, STEPS, strict=True))
    pairs = [
        related(a, b, (steps[b] - steps[a]) ** 0.5 / 200, upstream="a")
        for a in steps
        for b in steps
        if steps[a] < steps[b]
    ]
    saved = (model(name, run="/runs/sft", step=steps[name]) for name in sorted(CHECKPOINTS))
    tree = (Edge(parent=a, child=b, direct=True, basis="both") for a, b in pairwise(steps))
    return Lineage(models=(model("base"), *saved), pairs=tuple(pairs), tree=tuple(tree))


def grown(lineage, *edges, **pair_fields):
    """With these edges, and the models and pairs that they need."""
    new = {edge.child for edge in edges} - {each.name for each in lineage.models}
    fields = {"upstream": "a"} | pair_fields
    pairs = (related(edge.parent, edge.child, **fields) for edge in edges)
    return replace(
        lineage,
        models=(*lineage.models, *map(model, sorted(new))),
        pairs=(*lineage.pairs, *pairs),
        tree=(*lineage.tree, *edges),
    )


def workshop():
    """`catalogue()` with a run, an adapter off its middle, a declared edge and licences."""
    whole, run = catalogue(), training_run()
    licenses = {"base": "llama3", "chat": "mit"}
    whole = replace(
        whole,
        models=(*(replace(m, license=licenses.get(m.name)) for m in whole.models), *run.models[1:]),
        pairs=(*(replace(p, evidence=("28 matrices match.",)) for p in whole.pairs), *run.pairs),
        tree=(*(replace(e, method=e.weight and "ties") for e in whole.tree), *run.tree),
    )
    adapter = Edge(parent=CHECKPOINTS[2], child="lora", direct=True, operations=(LORA,))
    declared = Edge(parent="chat-q4", child="vendor", direct=False, basis="declared")
    return grown(grown(whole, adapter), declared, upstream=None)
