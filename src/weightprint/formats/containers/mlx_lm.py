"""Undo what mlx-lm does to a Hugging Face model as it converts it, by `model_type`."""

from collections.abc import Iterable
from dataclasses import replace

from weightprint.formats.encodings.floats import PLUS_ONE
from weightprint.formats.limits import quoted
from weightprint.formats.model import Encoding, Matrix, StoredTensor
from weightprint.formats.roles import role_of
from weightprint.formats.roles.names import word_set

from .base import Weights

SHIFTED_NORMS = word_set("qwen3_5 qwen3_5_moe qwen3_next")
"""1 was added to the gain of every norm in the language model but that of linear attention."""
KNOWN = SHIFTED_NORMS | word_set(
    # Their values are kept, though tensors may be stacked, split into runs of rows, or dropped.
    "cohere cohere2 deepseek_v3 gemma gemma2 gemma3 gemma3_text glm4 glm4_moe gpt2 granite "
    "granitemoe lfm2 llama mistral mistral3 mixtral olmo2 phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe "
    "smollm3 starcoder2"
)
"""The model types whose conversion is known. Any other is read with a warning."""
SHIFTED_PARTS = word_set("attn_norm ffn_norm attn_q_norm attn_k_norm output_norm")


def channels_first(tensor: StoredTensor) -> StoredTensor:
    """A one-dimensional convolution as PyTorch shapes it, if that moves no value."""
    shape = tensor.shape
    if len(shape) == 3 and 1 in shape[1:] and "conv" in tensor.name and not tensor.strides:
        return replace(tensor, shape=(shape[0], shape[2], shape[1]))
    return tensor


def undo_conversion(weights: Weights) -> Weights:
    """The weights of a file that MLX saved, in their Hugging Face form as far as that is known."""
    architecture = weights.hints.architecture
    matrices = [_unshifted(m) if is_shifted(architecture, m.name) else m for m in weights.matrices]
    if not (cause := _not_undone(architecture, matrices)):
        return replace(weights, matrices=matrices)
    caveat = f"{cause}: against the original, tensors may count as changed."
    hints = replace(weights.hints, unconverted=caveat)
    return replace(weights, matrices=matrices, hints=hints, warnings=[*weights.warnings, caveat])


def is_shifted(architecture: str | None, name: str) -> bool:
    if architecture not in SHIFTED_NORMS:
        return False
    role = role_of(name)
    is_in_tower = role.stack or (role.layer is None and not name.endswith("model.norm.weight"))
    return role.part in SHIFTED_PARTS and not role.is_bias and not is_in_tower


def _unshifted(matrix: Matrix) -> Matrix:
    kind = f"{matrix.encoding.kind}+1"
    return replace(matrix, encoding=Encoding(kind)) if kind in PLUS_ONE else matrix


def _not_undone(architecture: str | None, matrices: Iterable[Matrix]) -> str | None:
    if architecture not in KNOWN:
        what = f"the architecture {quoted(architecture)}" if architecture else "this architecture"
        return f"MLX's conversion of {what} is not known"
    if any(sum(length > 1 for length in matrix.shape) > 2 for matrix in matrices):
        return "MLX puts a convolution's channels last, which is not undone"
    return None
