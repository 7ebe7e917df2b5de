"""Find the members of a family that are merges of others."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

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

    Merges of the same parents can stand in for those, so they are set aside first, as in the tree.
    Only an exact sum may then have one as a parent.
    """
    names = paths.sample.names
    merges = find_averages(paths, names)
    rest = [each for each in names if each not in merges]
    on_a_base = find_merges_on_a_base(paths, rest)
    # The base is the parent that most of those have in common. Knowing it brings out the others.
    parents = Counter(parent for recipe in on_a_base.values() for parent in recipe.parents)
    if len(on_a_base) > 1:
        on_a_base |= find_merges_on_a_base(paths, rest, root=parents.most_common(1)[0][0])
    merges |= on_a_base
    others = [other for other in names if other != name]
    unmixed = [other for other in others if other not in merges]
    tries: list[tuple[Finder, list[str]]] = [
        *((finder, unmixed) for finder in (as_average, as_task_arithmetic, as_sparse)),
        *((finder, others) for finder in (as_average, as_task_arithmetic) if unmixed != others),
    ]
    return next(filter(None, (finder(paths, name, among) for finder, among in tries)), None)


def _find(
    paths: Paths, names: Sequence[str], finder: Finder, screen: Finder | None = None
) -> dict[str, Recipe]:
    unmixed, suspects = list(names), []
    # A merge can hide a second one that lies behind it, so search again without the first.
    while found := [name for name in unmixed if (screen or finder)(paths, name, unmixed)]:
        unmixed = [name for name in unmixed if name not in found]
        suspects += found
    return {name: recipe for name in suspects if (recipe := finder(paths, name, unmixed))}
