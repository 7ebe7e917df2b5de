"""Each case deals out a matrix's rows as llama.cpp's converter does, or with a mistake."""

import numpy as np
import pytest

import weightprint
from tests.support.checkpoints import write_gguf
from tests.support.models import llama, save
from weightprint.formats.roles import gguf_name, roles_of

WIDTH = 64
REST = {name: one for name, one in llama(layers=1, dtype=np.float32).items() if one.ndim == 2}
LAYER = "model.layers.0"
KEYS = {"qwen3next.ssm.group_count": 4}


def random(*shape):
    return np.random.default_rng(shape).normal(0, 0.02, shape).astype("f4")


def gpt_oss(wrong=False):
    stack, biases = random(4, WIDTH, 192), random(4, 192)
    down, name = random(4, 96, WIDTH), f"{LAYER}.mlp.experts"
    whole = {f"{name}.gate_up_proj": stack, f"{name}.gate_up_proj_bias": biases}
    parts = {"ffn_down_exps.weight": down.swapaxes(1, 2)}
    for first, part in enumerate(("up", "gate") if wrong else ("gate", "up")):
        parts[f"ffn_{part}_exps.weight"] = stack[..., first::2].swapaxes(1, 2)
        parts[f"ffn_{part}_exps.bias"] = biases[:, first::2]
    return "gpt-oss", whole | {f"{name}.down_proj": down}, parts


def qwen3_next(wrong=False):
    whole = random(4 * (16 + 16 + 32 + 32), WIDTH)
    heads = 2 if wrong else 4
    cuts = np.split(whole.reshape(heads, -1, WIDTH), np.array([64, 128, 256]) // heads, axis=1)
    *qkv, z = (cut.reshape(-1, WIDTH) for cut in cuts)
    parts = {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": z}
    return "qwen3next", {f"{LAYER}.linear_attn.in_proj_qkvz.weight": whole}, parts


def deepseek(wrong=False):
    whole = random(4 * (32 + 48), WIDTH)
    keys, values = np.split(whole.reshape(4, -1, WIDTH), [32], axis=1)
    keys = keys[[1, 0, 2, 3]] if wrong else keys
    parts = {"attn_k_b.weight": keys.swapaxes(1, 2), "attn_v_b.weight": values}
    return "deepseek2", {f"{LAYER}.self_attn.kv_b_proj.weight": whole}, parts


def convert(folder, case, change=lambda parts: parts):
    architecture, whole, parts = case
    stored = {gguf_name(role): REST[name] for name, role in roles_of(REST).items()}
    stored |= {f"blk.0.{name}": part for name, part in change(parts).items()}
    converted = write_gguf(folder / "m.gguf", stored, architecture, KEYS)
    return save(folder / "original", REST | whole), converted


CASES = pytest.mark.parametrize("case", [gpt_oss, qwen3_next, deepseek])


@CASES
def test_a_conversion_is_identical(tmp_path, case):
    original, converted = convert(tmp_path, case())
    assert weightprint.verify(converted, base=original, expect="identical", exact=True).ok
    assert weightprint.compare(converted, original).kind == "identical"


@CASES
def test_its_quantization_is_quantized(tmp_path, case):
    def quantize(parts):
        return parts | {n: (part.copy(), "Q8_0") for n, part in parts.items() if "weight" in n}

    original, converted = convert(tmp_path, case(), quantize)
    assert weightprint.compare(original, converted).kind == "quantized"
    assert weightprint.verify(converted, base=original, expect="quantized", exact=True).ok


@CASES
def test_rows_that_went_elsewhere_are_a_change(tmp_path, case):
    assert weightprint.compare(*convert(tmp_path, case(wrong=True))).kind == "modified"


@CASES
@pytest.mark.parametrize("change", ["edited", "dropped"])
def test_a_changed_part_is_a_change(tmp_path, case, change):
    def alter(parts):
        name, part = parts.popitem()
        part = part.copy()
        part.flat[5] += 0.01
        return parts | ({name: part} if change == "edited" else {})

    assert weightprint.compare(*convert(tmp_path, case(), alter)).kind == "modified"
