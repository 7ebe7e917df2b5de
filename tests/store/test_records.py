import math

import numpy as np

from weightprint.results import Pair
from weightprint.store.records import dump, load


def test_a_pair_survives_numpy_scalars_and_infinity():
    pair = Pair(
        a="a\0\n",
        b="b",
        verdict="related",
        drift=np.float32(0.5),
        layer_map=((np.intp(1), 2),),
        coverage=(math.inf, 1.0),
    )
    assert load(Pair, dump(pair), "the pair") == pair
