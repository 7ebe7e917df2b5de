"""Undo what llama.cpp's converter does to a Hugging Face model, by GGUF architecture.

The tables follow the converter's source; `benchmarks/conversions.py` holds them against it.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from weightprint.formats.limits import quoted
from weightprint.formats.model import Encoding, Matrix, Skipped, StoredTensor
from weightprint.formats.roles import Role, role_of
from weightprint.formats.roles.names import word_set

ROTARY_PAIRED = word_set(
    "arcee arctic baichuan bailingmoe chameleon deci deepseek granite granite_swa "
    "granitehybrid granitemoe graniteswitch internlm2 llada llama llama-embed minicpm mistral3 "
    "muse-glimmer muse-spark nanbeige nemotron_h nemotron_h_moe olmo smollm3 xverse"
)
"""In each head of Q and K, the two halves were interleaved."""
TILED_VALUE_HEADS = word_set("qwen35 qwen35moe")
"""Linear attention's value heads went from grouped by key head to tiled."""
VALUE_HEAD_PARTS = {
    **dict.fromkeys(("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), (False, 1)),
    **dict.fromkeys(("attn_qkv", "ssm_conv1d"), (True, 1)),
    "ssm_beta_alpha": (False, 2),
    "attn_qkv_gate": (True, 2),
}
"""Whether Q and K rows come first, and how many runs of value heads were fused."""
SHIFTED_NORMS = word_set(
    "gemma gemma2 gemma3 gemma-embedding minimax-m3 nemotron plamo3 qwen35 qwen35moe qwen3next "
    "step35"
)
"""1 was added to the gain of every norm but that of linear attention."""
_PLAMO_SHIFTS = {"post_attention_norm": 1 / 5, "post_ffw_norm": 5**-1.5}
OTHER_SHIFTS = {
    "plamo2": _PLAMO_SHIFTS | dict.fromkeys(("attn_norm", "ffn_norm", "output_norm"), 1.0),
    "plamo3": _PLAMO_SHIFTS,
}
EXPONENTIATED = word_set(
    "falcon-h1 granitehybrid jamba kimi-linear mamba mamba2 nemotron_h nemotron_h_moe plamo2 "
    "qwen35 qwen35moe qwen3next"
)
"""`A_log` became -exp(A_log)."""
TRANSPOSED = word_set("gpt2 jais")
"""A layer's matrices are [in, out] in the original."""
QKV_BY_HEAD = word_set("bloom gptneox")
"""The original has q, k and v together for each head."""
NOT_UNDONE = {
    **dict.fromkeys(("bailingmoe3", "glm5-next", "kimi-k3"), "changed linear attention's tensors"),
    "apertus": "moved the activation's parameters into the header",
    "bailingmoe": "may have normalized the head",
    "bitnet": "made the weights ternary",
    "chameleon": "reordered and repeated the norms of Q and K",
    "falcon-h1": "multiplied most matrices by constants",
    "muse-glimmer": "shifted some norms, and added others",
    "muse-spark": "shifted some norms, and added others",
    "jais": "scaled the embedding and the head",
    "qwen4exp": "joined, split and shifted tensors",
}
"""Changes that need more than one tensor, or numbers that the file does not keep."""
KNOWN = word_set(
    # Their values are kept, though tensors may be stacked, split into runs of rows, or dropped.
    "bailingmoe2 bert chatglm codeshell cohere2 command-r deepseek2 dots1 dream ernie4_5 "
    "ernie4_5-moe eurobert exaone exaone4 glm4 glm4moe hunyuan-dense hunyuan-moe jais2 lfm2 "
    "lfm2moe llada-moe minicpm3 minimax-m2 modern-bert mpt neo-bert nomic-bert olmo2 olmoe openelm "
    "orion phi2 phi3 phimoe qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3vl seed_oss "
    "smallthinker stablelm starcoder starcoder2 t5 t5encoder gemma4 llama4 "
    # All that is done to these is undone.
    "arcee arctic baichuan bloom deci deepseek falcon gemma gemma2 gemma3 gemma-embedding gpt2 "
    "gptneox granite granitehybrid granitemoe internlm2 jamba llada llama llama-embed mamba mamba2 "
    "minicpm mistral3 nemotron nemotron_h nemotron_h_moe olmo plamo2 plamo3 qwen35 qwen35moe "
    "smollm3 xverse "
    # `lineage.match.splits` follows the rows of these, and of `kv_b_proj`, into their parts.
    "gpt-oss qwen3next"
)
"""The architectures whose conversion is known. Any other is read with a warning."""
COMFY = word_set("aura cosmos flux hidream hyvid ltxv lumina2 sd1 sd3 sdxl wan")
"""ComfyUI-GGUF's, which keeps names and values."""

CONVERTED_NAMES = ("blk.", "output_norm.")
"""How the names of all the tensors that it changes begin."""

MAX_HEADS = 4096
"""Bounds the size of an order that is spelled out head by head."""

Order = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Converter:
    """What was done to one GGUF model."""

    metadata: Mapping[str, object]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def count(self, key: str, role: Role) -> int:
        """One of the architecture's sizes, which may differ by layer; 0 if it is not given."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        if isinstance(value, tuple) and role.layer is not None and role.layer < len(value):
            value = value[role.layer]
        return value if type(value) is int and value > 0 else 0

    def undo(self, matrix: Matrix) -> Matrix:
        role = role_of(matrix.name)
        # These keys do not describe a vision or audio tower, and the converter renames all it sees.
        if role.stack or not matrix.name.startswith(CONVERTED_NAMES):
            return matrix
        if role.part == "ssm_norm":  # Mamba 2 cuts this vector into groups
            matrix = _as_vector(matrix)
        if self.architecture in TRANSPOSED and role.layer is not None and not matrix.is_vector:
            return replace(matrix, shape=matrix.shape[::-1], transposed=True)
        order = _ORDERS.get(self.architecture, _no_order)(self, role, matrix.shape[0])
        options = dict(self._value_options(role, matrix))
        return replace(matrix, encoding=Encoding(matrix.encoding.kind, options), row_order=order)

    def caveat(self, tensors: Mapping[str, StoredTensor]) -> str | None:
        """Why an honest conversion may not equal its original, if it may not."""
        change = NOT_UNDONE.get(self.architecture)
        if any(name.replace("_k_b.", "_kv_b.") in tensors for name in tensors if "_k_b." in name):
            change = "added the parts of kv_b_proj beside it"
        if change:
            cause = f"The GGUF converter {change}, which is not undone"
        elif self.architecture in KNOWN | COMFY:
            return None
        else:
            cause = f"The conversion to the architecture {quoted(self.architecture)} is not known"
        return f"{cause}: against the original, tensors may count as changed."

    def _value_options(self, role: Role, matrix: Matrix) -> Iterator[tuple[str, float | str]]:
        architecture = self.architecture
        is_gain = role.projection == "norm" and role.part != "ssm_norm" and not role.is_bias
        shift = float(is_gain and architecture in SHIFTED_NORMS)
        if shift := OTHER_SHIFTS.get(architecture, {}).get(role.part, shift):
            yield "add", -shift
        if architecture in EXPONENTIATED and role.part == "ssm_a":
            yield "transform", "log-negated"
        is_tiled = architecture in TILED_VALUE_HEADS and role.part == "ssm_out"
        if is_tiled and (order := _tiled(self, role, matrix.columns)):
            yield "column_tiles", order[1]
            yield "column_heads", order[2]


def scaled_apart(tensors: Mapping[str, StoredTensor]) -> list[Skipped]:
    """An NVFP4 weight whose second scale is a tensor of its own is wrong without that scale."""
    return [
        Skipped(name, "NVFP4 with a separate scale cannot be decoded", tensor.size)
        for name, tensor in tensors.items()
        if tensor.dtype == "NVFP4" and name.removesuffix("weight") + "scale" in tensors
    ]


def _as_vector(matrix: Matrix) -> Matrix:
    return replace(matrix, shape=(matrix.size,), rows=1, columns=matrix.size)


def _fitted(lines: int, *axes: int) -> Order:
    """The axes, with the one given as -1 sized to make `lines`; nothing if they cannot."""
    known = -math.prod(axes)
    if known <= 0 or lines <= 0 or lines % known:
        return ()
    return tuple(lines // known if axis == -1 else axis for axis in axes)


def _unmoved(lines: int) -> Order:
    return (1, 1, 1, lines) if lines else ()


def _head_counts(converter: Converter, role: Role) -> tuple[int, int]:
    heads = converter.count("attention.head_count", role)
    return heads, converter.count("attention.head_count_kv", role) or heads


def _no_order(converter: Converter, role: Role, lines: int) -> Order:
    return ()


def _rotary_order(converter: Converter, role: Role, lines: int) -> Order:
    heads, kv_heads = _head_counts(converter, role)
    if role.part != "attn_qkv":
        return _fitted(lines, {"attn_q": heads, "attn_k": kv_heads}.get(role.part, 0), -1, 2, 1)
    values = lines // max(heads + 2 * kv_heads, 1) * kv_heads  # fused after Q and K were reordered
    order = _fitted(lines - values, heads + kv_heads, -1, 2, 1)
    return order and (*order, *_unmoved(values))


def _mrope_order(converter: Converter, role: Role, lines: int) -> Order:
    """With M-RoPE, the rotary rows of each head were sorted into the even and the odd ones."""
    if f"{converter.architecture}.rope.dimension_sections" not in converter.metadata:
        return ()
    heads, kv_heads = _head_counts(converter, role)
    rotary = converter.count("rope.dimension_count", role)
    count = {"attn_q": heads, "attn_k": kv_heads, "attn_qkv": heads + kv_heads}.get(role.part, 0)
    values = kv_heads * (role.part == "attn_qkv")
    if not count or count > MAX_HEADS or lines % (count + values) or rotary % 2:
        return ()
    if not 0 < rotary <= (size := lines // (count + values)):
        return ()
    return (1, 2, rotary // 2, 1, *_unmoved(size - rotary)) * count + _unmoved(values * size)


def _qkv_order(converter: Converter, role: Role, lines: int) -> Order:
    heads, _ = _head_counts(converter, role)
    return _fitted(lines, 1, 3, heads, -1) if role.part == "attn_qkv" else ()


def _falcon_order(converter: Converter, role: Role, lines: int) -> Order:
    heads, groups = _head_counts(converter, role)
    if role.part != "attn_qkv" or groups < 2 or heads % groups or lines % (heads + 2 * groups):
        return ()
    return groups, heads // groups, lines // (heads + 2 * groups)


def _tiled(converter: Converter, role: Role, lines: int, fused: int = 1) -> Order:
    key_heads = converter.count("ssm.group_count", role)
    tiles = converter.count("ssm.time_step_rank", role) // max(key_heads, 1)
    return _fitted(lines, fused, tiles, key_heads, -1) if tiles > 1 else ()


def _value_head_order(converter: Converter, role: Role, lines: int) -> Order:
    if role.part not in VALUE_HEAD_PARTS:
        return ()
    follows_keys, fused = VALUE_HEAD_PARTS[role.part]
    keys = 2 * converter.count("ssm.group_count", role) * converter.count("ssm.state_size", role)
    order = _tiled(converter, role, lines - keys * follows_keys, fused)
    return order and (*_unmoved(keys * follows_keys), *order)


_ORDERS: dict[str, Callable[[Converter, Role, int], Order]] = {
    **dict.fromkeys(ROTARY_PAIRED, _rotary_order),
    **dict.fromkeys(QKV_BY_HEAD, _qkv_order),
    **dict.fromkeys(TILED_VALUE_HEADS, _value_head_order),
    "falcon": _falcon_order,
    "glm4": _mrope_order,
}
