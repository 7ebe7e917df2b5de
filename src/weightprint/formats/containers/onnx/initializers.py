"""Turn an ONNX graph's tensors into a header, undoing what exporters do to linear layers."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from itertools import zip_longest

from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.containers.safetensors import DTYPE_BITS
from weightprint.formats.limits import check_limit, path_beside, quoted
from weightprint.formats.model import Header, Skipped, Span, StoredTensor
from weightprint.sources.base import File

from .graph import Graph, Node, Tensor
from .quantized import CODES, NOT_DECODED, PARTS, VARINTS
from .wire import Wire

FLOATS = {1: "F32", 10: "F16", 11: "F64", 16: "BF16"}
BUFFERS = {6: "I32", 7: "I64", 9: "BOOL", 12: "U32", 13: "U64"}
"""By `TensorProto.DataType`. Every other type but text holds quantized codes."""
INT64, STRING, BOOL = 7, 8, 9

_GENERATED_NAME = re.compile(r"onnx::.*|(.*/)?(val|_v|_val|t|permute|transpose|Constant\w*)?_?\d*")
_QUANTIZED_OPERATOR = re.compile(r"[Qq]uant|Integer|QLinear|NBits|Bnb4|FpQ4|^Q(Gemm|Attention|MoE)")
_QUANTIZATION_PARAMETER = re.compile(r"[._](scales?|zero_points?|qzeros|absmax)$")
_PARAMETER_NAME = re.compile(r"\w+(\.\w+)+")

Readers = Mapping[str, list[tuple[Node, int]]]
"""The nodes that take each value, with the place of that input."""


async def read_initializers(file: File, name: str) -> Header:
    graph = Graph(Wire(file))
    await graph.read_model()
    readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        for place, value in enumerate(node.inputs):
            readers[value].append((node, place))
    # A node's lone numbers, shapes and axes are part of the graph.
    tensors = [
        tensor
        for tensor in graph.tensors
        if not tensor.is_constant or (tensor.size > 1 and tensor.data_type not in (INT64, BOOL))
    ]
    taken, uses = {tensor.name for tensor in tensors}, Counter[str]()
    stored, skipped = list[StoredTensor](), []
    # How many tensors of each name are left, once the quantized groups have taken theirs.
    counts = Counter(tensor.name for tensor in tensors)
    named = {tensor.name: tensor for tensor in tensors if counts[tensor.name] == 1}
    for stem in [key.removesuffix("_quantized") for key in named if key.endswith("_quantized")]:
        group = [named.get(stem + ending) for ending in ("_quantized", *PARTS)]
        if found_parts := _quantized(file.location, name, stem, group, readers, taken):
            stored += found_parts
            counts.subtract(part.name for part in group if part)
    for tensor in (tensor for tensor in tensors if counts[tensor.name]):
        uses[tensor.name] += 1  # Subgraphs and functions have names of their own.
        own = tensor.name if uses[tensor.name] == 1 else f"{tensor.name}#{uses[tensor.name]}"
        found = _stored(file.location, name, own, tensor)
        if _is_scale(tensor, readers, counts):
            skipped.append(Skipped(own, "a scale or zero point of quantized values"))
        elif isinstance(found, Skipped):
            skipped.append(found)
        elif found.dtype in ("I32", "U32") and _feeds_quantized(tensor, readers):
            skipped.append(Skipped(own, NOT_DECODED, tensor.size))
        elif not _GENERATED_NAME.fullmatch(tensor.name):
            stored.append(found)
        elif tensor.size == 1:
            skipped.append(Skipped(own, "a constant of the graph, not a weight"))
        else:
            stored.append(_as_exported_from(found, readers.get(tensor.name, []), readers, taken))
    stored += _merged_copies(stored, readers, taken)
    files = tuple(sorted({tensor.span.file for tensor in stored} - {name}))
    check_limit(file.location, "the number of files", len(files), limits.MAX_FILES)
    if len({tensor.name for tensor in stored}) < len(stored):
        raise graph.wire.malformed("two tensors have one name")
    return Header(tuple(stored), skipped=tuple(skipped), files=files)


def _merged_copies(
    stored: list[StoredTensor], readers: Readers, taken: set[str]
) -> list[StoredTensor]:
    """Of parameters with equal values, torch exports one. The others are `Identity` nodes of it."""
    copies = {
        node.output: replace(tensor, name=node.output)
        for tensor in stored
        if tensor.dtype not in CODES.values()
        for node, _ in readers.get(tensor.name, [])
        if node.operator == "Identity" and _PARAMETER_NAME.fullmatch(node.output)
    }
    return [copy for name, copy in copies.items() if name not in taken]


def _is_scale(tensor: Tensor, readers: Readers, names: Container[str]) -> bool:
    """Whether it is a scale or a zero point. The name is not enough: `norm.scale` is a weight."""
    stem, is_named = _QUANTIZATION_PARAMETER.subn("", tensor.name)
    return bool(is_named) and (f"{stem}_quantized" in names or _feeds_quantized(tensor, readers))


def _feeds_quantized(tensor: Tensor, readers: Readers) -> bool:
    nodes = readers.get(tensor.name, [])[:1]
    return any(_QUANTIZED_OPERATOR.search(node.operator) for node, _ in nodes)


def _quantized(
    location: str,
    file: str,
    name: str,
    group: list[Tensor | None],
    readers: Readers,
    taken: set[str],
) -> list[StoredTensor]:
    """Codes, scales and zero points as `quantized` expects them. Nothing if they do not fit."""
    codes, scale, zeros = group
    if not (codes and scale and zeros and scale.size and scale.size == zeros.size):
        return []
    dtype, uses = CODES.get(codes.data_type), readers.get(codes.name, [])
    if not dtype or zeros.data_type != codes.data_type or scale.data_type not in FLOATS:
        return []
    is_matrix = len(codes.shape) in (2, 4) and min(codes.shape[:2]) > 1 and codes.size
    if not is_matrix or len(scale.shape) > 1 or not uses:
        return []
    node, place = uses[0]
    is_product = (node.operator, place) in (("MatMulInteger", 1), ("QLinearMatMul", 3))
    axes = [axis for axis, length in enumerate(codes.shape) if length == scale.size]
    by_column = len(codes.shape) == 2 and (axes == [1] or (is_product and 1 in axes))
    if not (scale.size == 1 or by_column or (axes == [0] and not is_product)):
        return []
    values, scales = _stored(location, file, name, codes, dtype), _stored(location, file, "", scale)
    points = _stored(location, file, "", zeros, dtype)
    if isinstance(points, Skipped) and zeros.listed and 0 < zeros.listed.length // zeros.size <= 10:
        points = StoredTensor(
            "", VARINTS, (zeros.size,), Span(file, zeros.listed.value, zeros.listed.length)
        )
    if isinstance(values, Skipped) or isinstance(scales, Skipped) or isinstance(points, Skipped):
        return []
    if is_product and _GENERATED_NAME.fullmatch(name):
        product = replace(node, operator="MatMul")
        values = _as_exported_from(values, [(product, 1)], readers, taken)
    elif by_column:
        values = replace(values, shape=values.shape[::-1], strides=(1, scale.size))
    parts = zip(PARTS, (scales, points), strict=True)
    return [values, *(replace(part, name=values.name + end) for end, part in parts)]


def _stored(
    location: str, file: str, name: str, tensor: Tensor, dtype: str | None = None
) -> StoredTensor | Skipped:
    dtype = dtype or FLOATS.get(tensor.data_type) or BUFFERS.get(tensor.data_type)
    if tensor.is_sparse:
        return Skipped(name, "a sparse tensor", tensor.size)
    if tensor.data_type == STRING:
        return Skipped(name, "text, not a weight")
    if not dtype:
        return Skipped(name, NOT_DECODED, tensor.size)
    length = tensor.size * DTYPE_BITS[dtype] // 8
    if tensor.is_external:
        span = _external(location, file, tensor, length)
    elif tensor.raw:
        span = Span(file, tensor.raw.value, tensor.raw.length)
    elif dtype in ("F32", "F64") and tensor.listed and tensor.listed.length == length:
        span = Span(file, tensor.listed.value, length)
    elif tensor.data_type in BUFFERS:
        return Skipped(name, "integer buffer, not a weight")
    elif length:
        return Skipped(name, "its values are listed one by one, or missing", tensor.size)
    else:
        span = Span(file, 0, 0)
    if span.length != length:
        raise FormatError(
            f"{location}: tensor {quoted(name)} of shape {tensor.shape} in {dtype} needs "
            f"{length:,} bytes, but has {span.length:,}."
        )
    return StoredTensor(name, dtype, tuple(tensor.shape), span)


def _external(location: str, file: str, tensor: Tensor, length: int) -> Span:
    numbers = tensor.external.get("offset", "0"), tensor.external.get("length", str(length))
    if not all(re.fullmatch(r"[0-9]{1,19}", number) for number in numbers):
        raise FormatError(f"{location}: tensor {quoted(tensor.name)} has no place in its file.")
    path = path_beside(location, file, tensor.external.get("location", ""))
    return Span(path, int(numbers[0]), int(numbers[1]))


def _module_of(node: Node) -> str:
    """`layer.0.mlp.2`, for `/layer.0/mlp/mlp.2/MatMul`: a numbered child repeats its parent."""
    scopes = node.name.split("/")[1:-1]
    pairs = zip_longest(scopes, scopes[1:], fillvalue="")
    return ".".join(scope for scope, child in pairs if not child.startswith(f"{scope}."))


def _as_exported_from(
    tensor: StoredTensor, uses: list[tuple[Node, int]], readers: Readers, taken: set[str]
) -> StoredTensor:
    """An exporter folds a linear layer's transpose into its weight, which loses its name."""
    if len(tensor.shape) != 2 or not uses or (uses[0][0].operator, uses[0][1]) != ("MatMul", 1):
        return tensor
    node, (inputs, outputs) = uses[0][0], tensor.shape
    added = (value for add, _ in readers.get(node.output, [])[:1] for value in add.inputs[:2])
    modules = [value.removesuffix(".bias") for value in added if value.endswith(".bias")]
    if node.name.startswith("/"):
        modules.append(_module_of(node))
    names = (f"{module}.weight" for module in modules if module)
    name = next((name for name in names if name not in taken), tensor.name)
    taken.add(name)
    return replace(tensor, name=name, shape=(outputs, inputs), strides=(1, outputs))
