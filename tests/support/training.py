"""A tiny language model, trained with real gradient steps: backpropagation and AdamW in NumPy.

Added noise is no stand-in for training. It has no weight decay, and two runs never agree.
"""

from functools import cache

import numpy as np

VOCABULARY, HIDDEN, NEURONS, LAYERS, BATCH = 256, 128, 256, 6, 4
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BLOCKS = [
    (f"model.layers.{layer}.mlp.up_proj.weight", f"model.layers.{layer}.mlp.down_proj.weight")
    for layer in range(LAYERS)
]


def batches(task, seed):
    """Pairs of tokens from a Zipf law. Each task has its own rule for the token that follows."""
    rules, rng = np.random.default_rng(task), np.random.default_rng([task, seed])
    ranks, following = (
        rules.permutation(VOCABULARY),
        rules.integers(VOCABULARY, size=(2, VOCABULARY)),
    )
    shares = 1 / (ranks + 4)
    while True:
        tokens = rng.choice(VOCABULARY, (2, BATCH), p=shares / shares.sum())
        which = rng.integers(2, size=BATCH)
        yield tokens, following[which, tokens[which, np.arange(BATCH)]]


def gradients(weights, tokens, targets):
    """Of the cross-entropy, through residual ReLU blocks with RMS norms."""

    def normed(x):
        scale = 1 / np.sqrt(np.mean(x * x, axis=1, keepdims=True))
        return x * scale, scale

    def through_norm(grad, y, scale):
        return scale * (grad - y * np.mean(grad * y, axis=1, keepdims=True))

    x, kept = weights[EMBEDDING][tokens].sum(axis=0), []
    for up, down in BLOCKS:
        y, scale = normed(x)
        active = np.maximum(y @ weights[up].T, 0)
        x = x + active @ weights[down].T
        kept.append((y, scale, active))
    y, scale = normed(x)
    error = np.exp(y @ weights[HEAD].T)
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(BATCH), targets] -= 1
    found, grad = {HEAD: error.T @ y}, through_norm(error @ weights[HEAD], y, scale)
    for (up, down), (y, scale, active) in zip(BLOCKS[::-1], kept[::-1], strict=True):
        inner = (grad @ weights[down]) * (active > 0)
        found |= {down: grad.T @ active, up: inner.T @ y}
        grad = grad + through_norm(inner @ weights[up], y, scale)
    found[EMBEDDING] = np.zeros_like(weights[EMBEDDING])
    for position in tokens:
        np.add.at(found[EMBEDDING], position, grad)
    return found


def run(start, task, *, steps=32, every=None, rate=1e-3, decay=0.01, penalty=0, seed=0, warmup=0):
    """The checkpoints of a run, on `transformers.Trainer`'s schedule: the rate falls linearly."""
    weights = {name: x.astype(np.float32) for name, x in start.items()}
    first, second = ({name: np.zeros_like(x) for name, x in weights.items()} for _ in range(2))
    saved = []
    for step, batch in zip(range(1, steps + 1), batches(task, seed), strict=False):
        now = rate * (step / warmup if step <= warmup else 1 - (step - 1) / steps)
        for name, loss_grad in gradients(weights, *batch).items():
            grad = loss_grad + penalty * weights[name] if penalty else loss_grad
            first[name] += 0.1 * (grad - first[name])
            second[name] += 0.001 * (grad * grad - second[name])
            spread = np.sqrt(second[name] / (1 - 0.999**step)) + 1e-8
            weights[name] *= 1 - now * decay
            weights[name] -= now / (1 - 0.9**step) * first[name] / spread
        if step % (every or steps) == 0:
            saved.append({name: x.copy() for name, x in weights.items()})
    return saved


def trained(start, task, **options):
    return run(start, task, **options)[-1]


@cache
def pretrained(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {EMBEDDING: (VOCABULARY, HIDDEN), HEAD: (VOCABULARY, HIDDEN)}
    for up, down in BLOCKS:
        shapes |= {up: (NEURONS, HIDDEN), down: (HIDDEN, NEURONS)}
    fresh = {name: rng.normal(0, 0.06, shape) for name, shape in shapes.items()}
    fresh[EMBEDDING] *= 15
    return trained(fresh, task=0, steps=60, rate=2e-3, seed=seed)
