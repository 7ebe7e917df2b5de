"""The tree of a family that is held in memory."""

from itertools import combinations

from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.lineage.pair.compare import compare
from weightprint.lineage.tree.families import trace


def tree_of(models):
    prints = {name: fingerprint_arrays(tensors) for name, tensors in models.items()}
    pairs = [
        compare(prints[x], prints[y], (x, y), detail=False) for x, y in combinations(prints, 2)
    ]
    return trace(list(prints), pairs, prints.__getitem__)
