"""Find the members of a family that are merges of others."""

from collections.abc import Callable, Sequence
from functools import partial

from weightprint.lineage import thresholds as th

from .methods import Recipe
from .paths import Paths
from .sparse import as_sparse, seems_sparse
from .sums import as_average, as_task_arithmetic

Finder = Callable[[Paths, str, Sequence[str]], Recipe | None]


def find_averages(paths: Paths, names: Sequence[str]) -> dict[str, Recipe]:
    return _find(paths, names, as_average)


def find_merges_on_a_base(
    paths: Paths, names: Sequence[str], root: str | None = None
) -> dict[str, Recipe]:
    """Task arithmetic, TIES and DARE, among models that are no averages."""
    merges = _find(paths, names, partial(as_task_arithmetic, root=root))
    rest = [name for name in names if name not in merges]
    return merges | _find(paths, rest, as_sparse, seems_sparse)


def recipe_of(paths: Paths, name: str) -> Recipe | None:
    """How one member was merged from the others, if it was.

    Merges of the same parents can stand in for those, so they are tried last.
    """
    others = [other for other in paths.sample.names if other != name]
    unmixed, tried = others, set()
    while likely := [
        other
        for other, weight in paths.closest_mix(name, unmixed).items()
        if abs(weight) > th.LEAST_WEIGHT and other not in tried
    ]:
        tried.update(likely)
        unmixed = [n for n in unmixed if not (n in likely and _any_recipe(paths, n, others))]
    recipe = _any_recipe(paths, name, unmixed)
    # TIES and DARE merges of the same parents hide each other, and come to light one by one.
    recipe = recipe or _find(paths, [*unmixed, name], as_sparse, seems_sparse).get(name)
    return recipe or (_any_recipe(paths, name, others) if unmixed != others else None)


def _any_recipe(paths: Paths, name: str, others: Sequence[str]) -> Recipe | None:
    finders: list[Finder] = [as_average, as_task_arithmetic, as_sparse]
    return next(filter(None, (finder(paths, name, others) for finder in finders)), None)


def _find(
    paths: Paths, names: Sequence[str], finder: Finder, screen: Finder | None = None
) -> dict[str, Recipe]:
    unmixed, suspects = list(names), []
    # A merge can hide a second one that lies behind it, so search again without the first.
    while found := [name for name in unmixed if (screen or finder)(paths, name, unmixed)]:
        unmixed = [name for name in unmixed if name not in found]
        suspects += found
    return {name: recipe for name in suspects if (recipe := finder(paths, name, unmixed))}
