"""The 8-bit weights of ONNX Runtime's quantizer: (codes - zero point) × scale.

The header holds the codes as `NAME`, with `NAME_scale` and `NAME_zero_point`. There is one of
each for the whole, or for each row of the codes.
"""

from weightprint.formats.containers.base import Tensors
from weightprint.formats.encodings.rows import read_span
from weightprint.formats.model import Encoding, Matrix, Skipped, StoredTensor
from weightprint.sources.base import Source

CODES = {2: "U8", 3: "I8"}
"""By `TensorProto.DataType`."""
PARTS = ("_scale", "_zero_point")
VARINTS = "VARINTS"
"""The dtype of zero points that are listed as protocol buffers' integers."""
NOT_DECODED = "quantized in a way that is not decoded"


async def read_quantized(
    source: Source, tensors: Tensors
) -> tuple[list[Matrix], list[Skipped], set[str]]:
    """The quantized matrices, those that cannot be decoded, and every name used up."""
    matrices, skipped, used = [], [], set[str]()
    for name, codes in tensors.items():
        if codes.dtype in CODES.values() and all(name + part in tensors for part in PARTS):
            scale, zeros = (tensors[name + part] for part in PARTS)
            used |= {name, scale.name, zeros.name}
            if matrix := await _matrix(source, codes, scale, zeros):
                matrices.append(matrix)
            else:
                skipped.append(Skipped(name, NOT_DECODED, codes.size))
    return matrices, skipped, used


async def _matrix(
    source: Source, codes: StoredTensor, scale: StoredTensor, zeros: StoredTensor
) -> Matrix | None:
    transposed = bool(codes.strides)
    rows = codes.shape[transposed]
    columns = codes.size // rows
    options: dict[str, int | float | str] = {
        "scales": scale.dtype,
        "block_rows": rows if transposed else rows // scale.size,
        "block_columns": columns // scale.size if transposed else columns,
    }
    spans = [codes.span, scale.span]
    if zeros.dtype == VARINTS:
        listed = await read_span(source, zeros.span)
        first = listed[: len(listed) // zeros.size]
        is_one_number = min(first[:-1], default=0x80) >= 0x80 > first[-1]
        if not is_one_number or listed != first * zeros.size:
            return None
        number = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(first)) % 256
        options["zero"] = number - 256 * (codes.dtype == "I8" and number >= 128)
    else:
        options |= {"zeros": zeros.dtype, "zeros_packed": 0}
        spans.append(zeros.span)
    encoding = Encoding(codes.dtype, options)
    return Matrix(codes.name, codes.shape, rows, columns, encoding, tuple(spans), transposed)
