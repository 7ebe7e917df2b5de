"""mergekit's methods in NumPy, with its defaults. `benchmarks.merges` runs mergekit itself."""

import numpy as np


def _each_tensor(combine, base, *models):
    return {n: combine(x, *(m[n] for m in models)).astype(x.dtype) for n, x in base.items()}


def slerp(first, second, t):
    def combine(a, b):
        cosine = np.vdot(a, b.astype(float)) / np.linalg.norm(a) / np.linalg.norm(b)
        if abs(cosine) > 0.9995:
            return (1 - t) * a + t * b
        angle = np.arccos(cosine)
        return (np.sin((1 - t) * angle) * a + np.sin(t * angle) * b) / np.sin(angle)

    return _each_tensor(combine, first, second)


def task_arithmetic(base, models, weights, *, sparsify=None, elect=False, normalize=False):
    shares = np.reshape(weights, (-1, 1))

    def combine(start, *tuned):
        deltas = [(x.astype(np.float32) - start).ravel() for x in tuned]
        deltas = shares * [sparsify(delta) if sparsify else delta for delta in deltas]
        agree = np.sign(deltas) == np.where(deltas.sum(axis=0) >= 0, 1, -1) if elect else 1
        divisor = (shares * agree).sum(axis=0) if normalize else 1
        mixed = (deltas * agree).sum(axis=0) / np.where(divisor == 0, 1, divisor)
        return start + mixed.reshape(start.shape)

    return _each_tensor(combine, base, *models)


def ties(base, models, weights, density):
    def largest(delta):
        return delta * (np.abs(delta) >= np.quantile(np.abs(delta), 1 - density))

    return task_arithmetic(base, models, weights, sparsify=largest, elect=True, normalize=True)


def dare(base, models, weights, density, *, elect=False):
    rng = np.random.default_rng(0)

    def at_random(delta):
        kept = delta * (rng.random(delta.shape) < density)
        return kept * np.abs(delta).sum() / (np.abs(kept).sum() or 1)

    return task_arithmetic(base, models, weights, sparsify=at_random, elect=elect)
