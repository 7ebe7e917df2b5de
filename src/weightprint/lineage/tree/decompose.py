"""A model as a merge of others. Sketches are linear, so least squares finds the weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from weightprint.errors import UsageError
from weightprint.fingerprint.model import Fingerprint
from weightprint.grouping import grouped
from weightprint.lineage.match.in_order import match_matrices, namesakes
from weightprint.lineage.match.layers import Layer, layer_of
from weightprint.lineage.match.links import Matching, Piece
from weightprint.results import LayerMix, Merge

from .ancestry import Ancestry
from .fit import Fit
from .geometry import FamilySample
from .merges import recipe_of
from .methods import Recipe
from .paths import Paths


def _explains(parts: list[Fit]) -> bool:
    return bool(sum(part.squared_distance for part in parts) <= Fit.total(parts).slack)


def decompose(name: str, model: Fingerprint, parents: Mapping[str, Fingerprint]) -> Merge:
    """Fit the model's matrices to the candidates', overall and by layer, and name the method."""
    pieces = [dict(_counterparts(parent, model)) for parent in parents.values()]
    for parent, found in zip(parents, pieces, strict=True):
        if not found:
            raise UsageError(f"{parent} has no matrix that lines up with one of {name}.")
    fits: list[tuple[Layer | None, Fit]] = []
    for tensor in model.tensors:
        if all(tensor in found for found in pieces):
            lines = [x[tensor].load(p) for x, p in zip(pieces, parents.values(), strict=True)]
            lines.append(model.rows(tensor))
            common = min(map(len, lines))
            fits.append((layer_of(tensor), Fit.of([each[:common] for each in lines])))
    if not fits:
        raise UsageError(f"No matrix of {name} has a counterpart in every one of the parents.")

    groups = grouped(fits, key=lambda entry: entry[0] or ("", -1))
    layers = {key: Fit.total([fit for _, fit in groups[key]]) for key in sorted(groups)}
    whole = Fit.total(list(layers.values()))
    recipe = _recipe(name, {**parents, name: model})
    matrices = [fit for _, fit in fits]
    merge = Merge(
        model=name,
        weights={},
        residual=whole.residual,
        explained=True,
        evidence=recipe.evidence,
        method=recipe.method,
        parents=tuple(parent for parent in parents if parent in recipe.parents),
    )
    if recipe.parents and not recipe.weights:
        return merge

    def named(fit: Fit) -> dict[str, float]:
        return dict(zip(parents, fit.weights.tolist(), strict=True))

    return replace(
        merge,
        weights=named(whole),
        explained=bool(recipe.parents) or _explains(matrices),
        layers=tuple(
            LayerMix(stack=s, layer=n if n >= 0 else None, weights=named(x), residual=x.residual)
            for (s, n), x in layers.items()
        ),
        evidence=(*recipe.evidence, *_remarks(whole, matrices, recipe)),
    )


def _recipe(name: str, models: dict[str, Fingerprint]) -> Recipe:
    sample = FamilySample(list(models), models.__getitem__)
    if name not in sample.names:
        return Recipe(evidence=("No method can be told from quantized or unreadable weights.",))
    paths = Paths(sample, Ancestry(sample.names, (), models.__getitem__).pair)
    return recipe_of(paths, name) or Recipe()


def _counterparts(parent: Fingerprint, model: Fingerprint) -> Iterator[tuple[str, Piece]]:
    """For each matrix, the matching piece of the parent: by content, or else by name."""
    matching = Matching(parent, model)
    match_matrices(matching)
    yield from ((own.name, Piece(theirs.name)) for theirs, own in namesakes(matching))
    for link in reversed(matching.links):
        link = link.across() if link.is_plain and link.b.axis == "columns" else link
        if link.b.axis == "rows" and link.b.positions(model)[0] == 0:
            yield link.b.name, link.a


def _remarks(whole: Fit, matrices: list[Fit], recipe: Recipe) -> Iterator[str]:
    nearest = math.sqrt(max(whole.distances[-1, :-1].min(), 0) / (whole.products[-1, -1] or 1))
    sizes = f"residual {whole.residual:.2g}; drift from the nearest parent {nearest:.2g}"
    if _explains([whole]):
        yield f"One set of weights explains all {len(matrices)} matrices ({sizes})."
    elif recipe.parents or _explains(matrices):
        yield f"The parents explain the model, with weights that vary by layer ({sizes})."
    else:
        yield f"The parents do not explain it ({sizes}): one is missing, or it was trained further."
        yield "The weights are only the closest fit. TIES and DARE show only beside their base."
    if _explains(matrices) and not (recipe.parents or recipe.evidence):
        yield "The fit shows no merge: a copy, a checkpoint or a merge's own parent fits so too."
    if not whole.is_determined:
        yield "Two parents hold the same values, so only the sum of their weights is known."
