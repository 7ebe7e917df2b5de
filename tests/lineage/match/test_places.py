"""Where names or roles are kept, each must hold the same values."""

import numpy as np
import pytest

import weightprint
from tests.support.checkpoints import LLAMA_KEYS, converted, write_gguf
from tests.support.models import llama, save

LLAMA = llama(layers=2, dtype=np.float32)
GATE, UP, QUERY = (
    f"model.layers.1.{part}_proj.weight" for part in ("mlp.gate", "mlp.up", "self_attn.q")
)
TABLE = "model.embed_tokens.weight"
RNG = np.random.default_rng(0)
RESNET = {
    f"resnet.layer1.{block}.{part}.weight": RNG.normal(size=shape).astype(np.float32)
    for block in range(3)
    for part, shape in (("conv1", (32, 32, 3, 3)), ("conv2", (32, 32, 3, 3)), ("bn1", 32))
}


def swapped(tensors, one, other):
    return tensors | {one: tensors[other], other: tensors[one]}


def without_prefix(tensors):
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items()}


SPELLINGS = {
    "same": save,
    "bare": lambda path, tensors: save(path, without_prefix(tensors)),
    "buffer": lambda path, tensors: save(path, tensors | {"position_ids": np.arange(9)}),
    "gguf": lambda path, tensors: write_gguf(
        path.with_suffix(".gguf"), converted(tensors), keys=LLAMA_KEYS
    ),
}


def kinds(folder, write, base, *copies):
    original = save(folder / "base", base)
    paths = (write(folder / f"copy{place}", copy) for place, copy in enumerate(copies))
    return [weightprint.compare(original, path).kind for path in paths]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_swap_or_a_transpose_is_seen_however_names_are_spelled(tmp_path, spelling):
    output = QUERY.replace("q_", "o_")
    copies = LLAMA, swapped(LLAMA, GATE, UP), LLAMA | {output: LLAMA[output].T}
    found = kinds(tmp_path, SPELLINGS[spelling], LLAMA, *copies)
    assert found == ["identical", "modified", "modified"]


@pytest.mark.parametrize("spelling", ["same", "bare", "buffer"])
def test_a_swap_is_seen_under_names_with_no_role(tmp_path, spelling):
    parts = [[f"resnet.layer1.{n}.{part}.weight" for n in (0, 2)] for part in ("conv1", "bn1")]
    copies = RESNET, *(swapped(RESNET, *names) for names in parts)
    found = kinds(tmp_path, SPELLINGS[spelling], RESNET, *copies)
    assert found == ["identical", "modified", "modified"]


def test_one_oblong_matrix_turned_is_no_change_of_layout(tmp_path):
    copies = ({name: LLAMA[name].T for name in names} for names in ([TABLE], [GATE, UP]))
    assert kinds(tmp_path, save, LLAMA, *(LLAMA | copy for copy in copies)) == ["modified"] * 2


def test_the_parts_of_a_fused_tensor_have_an_order(tmp_path):
    rest = {name: tensor for name, tensor in LLAMA.items() if name not in (GATE, UP)}
    copies = (
        rest | {GATE.replace("gate", "gate_up"): np.vstack([LLAMA[name] for name in order])}
        for order in ((GATE, UP), (UP, GATE))
    )
    assert kinds(tmp_path, save, LLAMA, *copies) == ["identical", "modified"]


@pytest.mark.parametrize("rows", [[3], [160], [315, 315], [3, 200]])
def test_inserted_tokens_change_no_other_row(tmp_path, rows):
    table = np.insert(LLAMA[TABLE], rows, llama(1, dtype=np.float32)[TABLE][: len(rows)], axis=0)
    models = save(tmp_path / "base", LLAMA), save(tmp_path / "copy", LLAMA | {TABLE: table})
    for pair in (weightprint.compare(*models), weightprint.compare(*models[::-1])):
        assert (pair.drift, pair.top_rows, pair.changes) == (0, (), ("vocabulary-resized",))


@pytest.mark.parametrize("factor", [1e-3, 1e3, 1e5])
def test_a_scaled_copy_points_the_same_way(tmp_path, factor):
    copy = save(tmp_path / "copy", {name: factor * tensor for name, tensor in LLAMA.items()})
    pair = weightprint.compare(save(tmp_path / "base", LLAMA), copy)
    assert (pair.similarity, pair.drift) == pytest.approx((1, abs(factor - 1)))
