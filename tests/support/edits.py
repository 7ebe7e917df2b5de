"""Seeded changes to a `{name: array}` model: layers, vocabulary, fusing, edits, merges, twins."""

import re

import numpy as np

from tests.support.layouts import LAYER, layer_of, names_of

COMPUTED = re.compile(r"\.attn\.(masked_)?bias$|encoder\.embed_positions|position_ids|inv_freq")


def is_learned(name, tensor):
    return tensor.dtype.kind not in "iub" and not COMPUTED.search(name)


def depth(tensors):
    return len({layer_of(name) for name in tensors} - {None})


def cast(tensors, dtype):
    return {name: tensor.astype(dtype) for name, tensor in tensors.items()}


def _spread(tensor):
    return float(np.sqrt(np.mean(np.square(tensor, dtype=np.float32))))


def _random_like(tensor, rng, *, scale=1.0, shape=None):
    values = rng.standard_normal(shape or tensor.shape, np.float32) * (scale * _spread(tensor))
    return values.astype(tensor.dtype)


def spliced(*picks):
    """Layers from several models, as `(tensors, layers)` pairs. The first gives all the rest."""
    result = {name: tensor for name, tensor in picks[0][0].items() if layer_of(name) is None}
    sources = [(tensors, layer) for tensors, layers in picks for layer in layers]
    for place, (tensors, layer) in enumerate(sources):
        for name, tensor in tensors.items():
            if layer_of(name) == layer:
                start, stop = LAYER.search(name).span(1)
                result[f"{name[:start]}{place}{name[stop:]}"] = tensor
    return result


def with_layers(tensors, layers):
    """These layers, renumbered: `[0, 2]` drops some, `[0, 1, 2, 1, 2, 3]` repeats some."""
    return spliced((tensors, layers))


def with_inserted_layers(tensors, after, *, fresh=False, seed=0):
    """A layer that writes almost nothing after each of `after`: a copy of it, or `fresh` noise."""
    rng = np.random.default_rng([seed, 3])
    layers = sorted([*range(depth(tensors)), *after])
    inserted = {place for place in range(1, len(layers)) if layers[place] == layers[place - 1]}
    result = with_layers(tensors, layers)
    writers = set(names_of(result, "o", "down"))
    for name, tensor in result.items():
        if layer_of(name) not in inserted:
            continue
        if name in writers:
            result[name] = _random_like(tensor, rng, scale=0.01)
        elif fresh and tensor.ndim == 2:
            result[name] = _random_like(tensor, rng)
    return result


def with_more_tokens(tensors, count, *, seed=0):
    rng = np.random.default_rng([seed, 4])

    def grow(tensor):
        return np.concatenate([tensor, _random_like(tensor, rng, shape=(count, *tensor.shape[1:]))])

    return tensors | {name: grow(tensors[name]) for name in names_of(tensors, "embedding", "head")}


def fused(tensors):
    """A Llama with Q, K and V in one matrix and gate and up in another, as Phi-3 stores them."""
    result = dict(tensors)
    for whole, parts in {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}.items():
        for name in names_of(tensors, parts[0]):
            pattern = name.replace(f".{parts[0]}_proj", ".{}_proj")
            pieces = [result.pop(pattern.format(part)) for part in parts]
            result[pattern.format(whole)] = np.concatenate(pieces)
    return result


def with_experts(tensors, count):
    """A Llama with each MLP's neurons dealt out to `count` experts, a tensor for each."""
    result = dict(tensors)
    for name in names_of(tensors, "gate", "up", "down"):
        pieces = np.split(result.pop(name), count, axis=int("down_proj" in name))
        for expert, piece in enumerate(pieces):
            result[name.replace("mlp.", f"mlp.experts.{expert}.")] = np.ascontiguousarray(piece)
    return result


def stacked(tensors):
    """The experts of `with_experts` in one three-axis tensor for each projection."""
    stacks = {}
    for name, tensor in tensors.items():
        stacks.setdefault(re.sub(r"experts\.\d+\.(\w+)\.weight", r"experts.\1", name), []).append(
            tensor
        )
    return {name: each[0] if name in tensors else np.stack(each) for name, each in stacks.items()}


def with_edited_rows(tensors, name, rows, *, size=0.2, seed=0):
    """Some stored rows of one matrix, moved by `size` times the matrix's typical value."""
    edited, rows = tensors[name].copy(), list(rows)
    shape = (len(rows), edited.shape[1])
    edited[rows] += _random_like(edited, np.random.default_rng([seed, 5]), scale=size, shape=shape)
    return tensors | {name: edited}


def with_low_rank_edit(tensors, names=None, *, drift=0.01, rank=4, seed=0):
    """A change of exactly `drift` to each named matrix; by default, to all those in layers."""
    rng = np.random.default_rng([seed, 6])

    def edit(tensor):
        delta = rng.normal(size=(len(tensor), rank)) @ rng.normal(size=(rank, tensor.shape[1]))
        delta *= drift * _spread(tensor) / _spread(delta)
        return (tensor.astype(np.float32) + delta.astype(np.float32)).astype(tensor.dtype)

    if names is None:
        names = [name for name, t in tensors.items() if t.ndim == 2 and layer_of(name) is not None]
    return tensors | {name: edit(tensors[name]) for name in names}


def merged(models, weights):
    """A linear merge. `weights` is a list, or gives one for each layer (None outside layers)."""

    def mix(name):
        shares = weights(layer_of(name)) if callable(weights) else weights
        pairs = zip(shares, models, strict=True)
        return sum(float(share) * model[name].astype(np.float32) for share, model in pairs)

    return {
        name: mix(name).astype(tensor.dtype) if is_learned(name, tensor) else tensor
        for name, tensor in models[0].items()
    }


def random_twin(tensors, *, seed=0):
    """The same names, vectors and computed tables, around fresh random matrices."""
    rng = np.random.default_rng([seed, 7])
    return {
        name: _random_like(tensor, rng) if tensor.ndim > 1 and is_learned(name, tensor) else tensor
        for name, tensor in tensors.items()
    }
