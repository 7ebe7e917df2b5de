"""mlx-lm changes some weights as it converts a model."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import weightprint
from tests.support.models import llama, save

BF16 = ml_dtypes.bfloat16
CONV, TOWER = "model.layers.0.linear_attn.conv1d.weight", "visual.blocks.0.norm1.weight"
KEPT = (TOWER, "visual.merger.norm.weight", "model.layers.0.linear_attn.norm.weight")
RNG = np.random.default_rng(0)
NORMS = {n: RNG.normal(0, 0.1, 64).astype(BF16) for n, t in llama(layers=2).items() if t.ndim == 1}
MODEL = llama(layers=2) | NORMS | {name: RNG.normal(1, 0.1, 64).astype(BF16) for name in KEPT}
MODEL[CONV] = RNG.normal(0, 0.1, (64, 1, 4)).astype(BF16)
CONVERTED = MODEL | {name: (gain.astype("f4") + 1).astype(BF16) for name, gain in NORMS.items()}
CONVERTED[CONV] = MODEL[CONV].reshape(64, 4, 1)
CARD = "---\nbase_model: org/base\nbase_model_relation: quantized\n---\n"


def saved_by_mlx(folder, tensors, model_type):
    save(folder, tensors, config={"model_type": model_type}, card=CARD)
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    return folder


def test_norms_to_which_one_was_added_are_a_rounding(tmp_path):
    base = save(tmp_path / "base", MODEL)
    copy = saved_by_mlx(tmp_path / "copy", CONVERTED, "qwen3_next")
    assert not weightprint.inspect(copy).warnings
    assert weightprint.verify(copy, base=base, expect="quantized", exact=True).ok
    edit = {"model.norm.weight": CONVERTED["model.norm.weight"] + BF16(0.03)}
    edited = saved_by_mlx(tmp_path / "edited", CONVERTED | edit, "qwen3_next")
    assert weightprint.compare(base, edited).kind == "modified"


@pytest.mark.parametrize(
    ("model_type", "kernel", "status"),
    [("llama", 1, "contradicted"), ("falcon_h1", 1, "unchecked"), ("llama", 3, "unchecked")],
)
def test_a_conversion_that_is_not_undone_contradicts_no_claim(tmp_path, model_type, kernel, status):
    patches = RNG.normal(0, 0.1, (64, 32, kernel, kernel)).astype(BF16)
    weightprint.index(save(tmp_path / "base", MODEL | {"patches.weight": patches}), name="org/base")
    moved = {"patches.weight": np.ascontiguousarray(patches.transpose(0, 2, 3, 1))}
    weightprint.index(saved_by_mlx(tmp_path / "copy", CONVERTED | moved, model_type))
    assert [claim.status for claim in weightprint.get_lineage().claims] == [status]
