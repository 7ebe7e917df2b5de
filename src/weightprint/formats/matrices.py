"""From a plainly stored tensor to its logical matrices, or to the reason that it has none.

Shapes decide wherever they can, so that renaming a model does not change what is read of it.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache

from weightprint.formats import limits
from weightprint.formats.encodings import DECODERS, tiles
from weightprint.formats.limits import check_limit, quoted
from weightprint.formats.model import EMPTY, Encoding, Matrix, Skipped, Span, StoredTensor

INPUT_FIRST_EXPERTS = frozenset({"gpt_oss", "llama4", "llama4_text", "aria", "aria_text"})
"""Model types that stack their experts as [expert, in, out]."""
SMALLEST_EXPERT_SIDE = 32  # wider than the kernel of nearly any one-dimensional convolution
SMALLEST_MASK_SIDE = 16  # wider than any kernel of a convolution with one channel in and out
LONGEST_INTEGER_BUFFER = 1 << 16  # a longer run of bytes is a flattened, packed matrix
PACKED_VALUES_PER_BYTE = 2  # a guess at an unknown packing: nearly all are 4-bit

_plain_encoding = cache(Encoding)  # One object for all the tensors of a type.
_COUNTER_DTYPES = frozenset({"BOOL", "I64", "U64"})
_PACKING_DTYPES = frozenset({"I8", "U8", "I16", "U16", "I32", "U32"})
_MASKS = frozenset({"mask", "masked_bias", "causal_mask", "attn_mask", "attention_mask"})
# Masks if they are square. Pruning's `weight_mask` is not one: it decides the weight's values.
_SQUARE_MASKS = re.compile(r"(attn|attention)\.bias$|(?<!weight)_mask$")
_ROTARY_ENDINGS = (
    *("inv_freq", "cos_cached", "sin_cached", "freqs_cis", "rope.freqs"),
    *("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"),
)
_INDICES = re.compile(r"(_ids?|_index|_indices|_idx|_idxs)$")
_EXPERTS = re.compile(r"experts|_exps|switch_mlp|(^|[._])moe\.")


def plain_matrices(
    location: str, tensors: Iterable[StoredTensor], input_first: Collection[tuple[int, ...]] = ()
) -> tuple[list[Matrix], list[Skipped]]:
    """`input_first` holds the shapes of the stacks that are [expert, in, out]."""
    matrices: list[Matrix] = []
    skipped = []
    for tensor in tensors:
        if left_out := _skipped(tensor):
            skipped.append(left_out)
        elif _is_column_major(tensor):
            stored = _whole(replace(tensor, shape=tensor.shape[::-1]))
            matrices.append(replace(stored, shape=stored.shape[::-1], transposed=stored.rows > 1))
        else:
            shape = _logical_shape(tensor.shape)
            count = shape[0] if _is_stack(tensor.name, shape) else 0
            total = len(matrices) + count
            check_limit(location, "the number of matrices", total, limits.MAX_TENSORS)
            found = _experts(tensor, shape, shape in input_first) if count else [_whole(tensor)]
            if not tensor.is_contiguous:
                found = [
                    tiles.tiled(m, tensor, at if count else None) for at, m in enumerate(found)
                ]
            matrices += found
    return matrices, skipped


def _skipped(tensor: StoredTensor) -> Skipped | None:
    """Why a tensor gives no matrix, or None if it gives one or more."""
    if reason := _why_not_a_weight(tensor):
        return Skipped(tensor.name, reason)
    if tensor.dtype not in DECODERS or not DECODERS[tensor.dtype].is_dtype:
        return _undecodable(tensor)
    if not (tensor.is_contiguous or _is_column_major(tensor) or tiles.can_follow(tensor)):
        return Skipped(tensor.name, "its strides cannot be followed", tensor.size)
    shape = _logical_shape(tensor.shape)
    if _is_stack(tensor.name, shape) and not _parts_start_blocks(tensor, shape):
        return Skipped(tensor.name, "its blocks run across the matrices of a stack", tensor.size)
    return None


def _is_column_major(tensor: StoredTensor) -> bool:
    return len(tensor.shape) == 2 and tensor.strides == (1, tensor.shape[0])


def _parts_start_blocks(tensor: StoredTensor, shape: tuple[int, ...]) -> bool:
    """Whether each matrix of a stack begins at a block of its type."""
    block = DECODERS[tensor.dtype].strides(_whole(tensor))[0]
    return math.prod(shape[1:]) % block.values == 0


def _why_not_a_weight(tensor: StoredTensor) -> str | None:
    name, shape = tensor.name, tensor.shape
    if not tensor.size:
        return EMPTY
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    is_mask_shaped = is_square and shape[:-2] == (1, 1) and shape[-1] >= SMALLEST_MASK_SIDE
    is_mask_named = name.rpartition(".")[2] in _MASKS or (is_square and _SQUARE_MASKS.search(name))
    if is_mask_shaped or is_mask_named:
        return "attention mask, not a weight"
    if name.endswith(_ROTARY_ENDINGS):
        return "rotary table, computed and not learned"
    if tensor.dtype in _COUNTER_DTYPES or (
        tensor.dtype in _PACKING_DTYPES and not _may_be_packed(tensor)
    ):
        return f"{'bool' if tensor.dtype == 'BOOL' else 'integer'} buffer, not a weight"
    return None


def _may_be_packed(tensor: StoredTensor) -> bool:
    if _INDICES.search(tensor.name):
        return False
    is_buffer_shaped = (
        len(_logical_shape(tensor.shape)) == 1 and tensor.size <= LONGEST_INTEGER_BUFFER
    )
    return not is_buffer_shaped or "weight" in tensor.name.rpartition(".")[2]


def _undecodable(tensor: StoredTensor) -> Skipped:
    if tensor.dtype in _PACKING_DTYPES:
        reason = f"{tensor.dtype} integers packed in a way that cannot be decoded"
        return Skipped(tensor.name, reason, tensor.span.length * PACKED_VALUES_PER_BYTE)
    return Skipped(tensor.name, f"{tensor.dtype} cannot be decoded", tensor.size)


def input_first_shapes(
    tensors: Collection[StoredTensor], model_type: str | None
) -> set[tuple[int, ...]]:
    """The shapes of the stacks that are [expert, in, out].

    A fused gate and up projection is twice as wide as the down projection, which shows the
    orientation whatever the sizes. Without such a pair, the model type says.
    """
    stacks = {t.shape for t in tensors if _is_stack(t.name, t.shape)}
    pairs = [(shape, (shape[0], shape[2] // 2, shape[1])) for shape in stacks]
    found = {shape for pair in pairs if pair[1] in stacks for shape in pair}
    has_output_first_pair = any((n, b, a // 2) in stacks for n, a, b in stacks)
    if not found and not has_output_first_pair and model_type in INPUT_FIRST_EXPERTS:
        return stacks
    return found


@lru_cache
def _logical_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    return shape[long_axes[0] :] if len(long_axes) > 1 else (math.prod(shape),)


def _whole(tensor: StoredTensor) -> Matrix:
    shape = _logical_shape(tensor.shape)
    rows = shape[0] if len(shape) > 1 else 1
    encoding = _plain_encoding(tensor.dtype)
    return Matrix(tensor.name, shape, rows, tensor.size // rows, encoding, (tensor.span,))


def _experts(tensor: StoredTensor, shape: tuple[int, ...], transposed: bool) -> Iterator[Matrix]:
    count, rows, columns = shape
    logical = (columns, rows) if transposed else (rows, columns)
    encoding, length = _plain_encoding(tensor.dtype), tensor.span.length // count
    for index in range(count):
        spans = (Span(tensor.span.file, tensor.span.offset + index * length, length),)
        yield Matrix(f"{tensor.name}[{index}]", logical, rows, columns, encoding, spans, transposed)


def check_size(location: str, matrix: Matrix) -> None:
    """Refuse a matrix whose sketches would not fit in memory."""
    rows, columns = matrix.rows, matrix.columns
    for what, found, limit in (
        ("length", columns * matrix.is_vector, limits.MAX_VECTOR_LENGTH),
        ("row width", columns * (not matrix.is_vector), limits.MAX_ROW_WIDTH),
        ("number of rows", rows, limits.MAX_ROWS),
    ):
        if found > limit:
            what = f"unless --exclude leaves it out, the {what} of {quoted(matrix.name)}"
            check_limit(location, what, found, limit)


def _is_stack(name: str, shape: tuple[int, ...]) -> bool:
    """Three axes are [expert, out, in], or a convolution's [out, in, kernel]."""
    if len(shape) != 3:
        return False
    count, *sides = shape
    if min(sides) >= SMALLEST_EXPERT_SIDE and count <= max(sides):
        return True
    return min(sides) > 1 and bool(_EXPERTS.search(name))
