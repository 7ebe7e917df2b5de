"""Round-to-nearest quantizers, written from each format's description and not from the decoders.

Each takes a weight [out, in], and gives its tensors by the ends of their names with the values
that they stand for. `benchmarks/decoders.py` holds the decoders against the real libraries.
"""

import json
from functools import partial

import ml_dtypes
import numpy as np

NF4 = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def nearest(table, values):
    return np.abs(values[..., None] - table).argmin(axis=-1).astype(np.uint8)


def words(codes, bits):
    """Pack the last axis into 32-bit words, lowest bits first."""
    stream = (codes.astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)


def peaks(weight, block):
    rows, columns = (
        np.arange(0, size, step) for size, step in zip(weight.shape, block, strict=True)
    )
    return np.maximum.reduceat(np.maximum.reduceat(np.abs(weight), rows), columns, axis=1)


def spread(table, block, shape):
    return np.repeat(np.repeat(table, block[0], 0), block[1], 1)[: shape[0], : shape[1]]


def fp8(weight, block=(128, 128), name="weight_scale_inv", exponents=False):
    scales = peaks(weight, block) / 448
    if exponents:
        stored = (np.ceil(np.log2(scales)) + 127).astype(np.uint8)
        scales = np.exp2(stored - np.float32(127))
    each = spread(scales, block, weight.shape)
    codes = (weight / each).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, name: stored if exponents else scales}, codes.astype("f4") * each


def int8(weight, bitsandbytes=False):
    peak = np.abs(weight).max(axis=1, keepdims=True)
    codes = np.rint(weight / peak * 127).astype(np.int8)
    own = {"SCB": peak[:, 0], "weight_format": np.array(0, np.uint8)}
    scales = own if bitsandbytes else {"weight_scale": peak / 127}
    return {"weight": codes, **scales}, codes * peak / 127


def affine(weight, bits, groups):
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (np.stack([end(part, axis=1) for part in members], 1) for end in (np.min, np.max))
    scales = ((high - low) / (2**bits - 1)).astype(np.float16)
    zeros = np.rint(-low / scales)
    codes = np.clip(np.rint(weight / scales[:, groups]) + zeros[:, groups], 0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(weight, bits=4, version=1, reordered=False):
    groups = np.arange(weight.shape[1]) // 32
    groups = np.random.default_rng(0).permutation(groups) if reordered else groups
    codes, scales, zeros, values = affine(weight, bits, groups)
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words((zeros.T - (version == 1)) % 2**bits, bits),
        "scales": scales.T,
        "g_idx": groups.astype(np.int32),
    }, values


def awq(weight):
    def pack(codes):
        return words(codes.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]], 4).reshape(
            codes.shape[1], -1
        )

    codes, scales, zeros, values = affine(weight, 4, np.arange(weight.shape[1]) // 32)
    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, values


def compressed(weight, bits=4, reordered=False):
    groups = np.arange(weight.shape[1]) // 32
    groups = np.random.default_rng(0).permutation(groups) if reordered else groups
    codes, scales, zeros, values = affine(weight, bits, groups)
    return {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": words(zeros.T, bits).T,
        "weight_shape": np.array(weight.shape),
        **({"weight_g_idx": groups.astype(np.int32)} if reordered else {}),
    }, values


def nf4(weight, nested=False):
    flat = weight.reshape(-1)
    absmax = peaks(flat[None], (1, 64))[0]
    codes = nearest(NF4, flat / np.repeat(absmax, 64)[: flat.size])
    pairs = np.pad(codes, (0, flat.size % 2)).reshape(-1, 2)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": weight.shape}
    parts = {"absmax": absmax, "quant_map": NF4}
    if nested:
        table, offset = np.linspace(-1, 1, 256, dtype=np.float32), absmax.mean()
        outer = peaks((absmax - offset)[None], (1, 32))[0]
        each = np.repeat(outer, 32)[: absmax.size]
        small = nearest(table, (absmax - offset) / each)
        absmax = table[small] * each + offset
        parts |= {"absmax": small, "nested_absmax": outer, "nested_quant_map": table}
        state |= {"nested_blocksize": 32, "nested_offset": float(offset)}
    parts["quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    tensors = {f"weight.{name}": part for name, part in parts.items()}
    values = NF4[codes] * np.repeat(absmax, 64)[: flat.size]
    return {"weight": pairs[:, :1] << 4 | pairs[:, 1:], **tensors}, values.reshape(weight.shape)


def mxfp4(weight):
    exponents = np.floor(np.log2(peaks(weight, (1, 32)))) - 2
    each = spread(np.exp2(exponents), (1, 32), weight.shape)
    codes = nearest(E2M1, weight / each)
    packed, scales = codes[:, ::2] | codes[:, 1::2] << 4, (exponents + 127).astype(np.uint8)
    return {"weight_packed": packed, "weight_scale": scales}, E2M1[codes] * each


def nvfp4(weight):
    overall = np.abs(weight).max() / np.float32(6 * 448)
    scales = (peaks(weight, (1, 16)) / 6 / overall).astype(ml_dtypes.float8_e4m3fn)
    each = spread(scales.astype(np.float32) * overall, (1, 16), weight.shape)
    codes = nearest(E2M1, weight / each)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}, E2M1[codes] * each


SCHEMES = {
    "fp8-block": fp8,
    "fp8-row": partial(fp8, block=(1, 10**4), name="weight_scale"),
    "fp8-tensor": partial(fp8, block=(10**4, 10**4), name="qscale_weight"),
    "mxfp8": partial(fp8, block=(1, 32), exponents=True),
    "int8": int8,
    "bitsandbytes-int8": partial(int8, bitsandbytes=True),
    **{f"gptq{bits}": partial(gptq, bits=bits) for bits in (2, 3, 4, 8)},
    "gptq-v2": partial(gptq, version=2),
    "gptq-reordered": partial(gptq, reordered=True),
    "awq": awq,
    **{f"compressed{bits}": partial(compressed, bits=bits) for bits in (4, 5, 8)},
    "compressed-reordered": partial(compressed, reordered=True),
    "nf4": nf4,
    "nf4-nested": partial(nf4, nested=True),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
}


def packed(tensors, scheme):
    """A model with every projection quantized, and the values of all its weights."""
    stored, values = {}, {}
    for name, tensor in tensors.items():
        parts, values[name] = {"weight": tensor}, tensor.astype(np.float32)
        if "_proj" in name:
            parts, values[name] = SCHEMES[scheme](values[name])
        stored |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
    return stored, values


# Layouts that take a config or a marker to read.


def mlx_affine(weight, bits=4, size=64):
    """The bias is each group's extreme, and the scale is stretched so that zero is a level."""
    groups = weight.reshape(len(weight), -1, size)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    edge = np.where(high > -low, high, low)
    exact = -edge / np.rint(np.abs(edge) * (2**bits - 1) / (high - low))
    codes = np.rint((groups - edge) / exact).clip(0, 2**bits - 1)
    scales, biases = (table.astype(ml_dtypes.bfloat16) for table in (exact, edge))
    values = codes * scales.astype("f4") + biases.astype("f4")
    stored = words(codes.reshape(weight.shape), bits).view(np.uint32)
    parts = {"weight": stored, "scales": scales[..., 0], "biases": biases[..., 0]}
    return parts, values.reshape(weight.shape)


def tiled(table):
    """cuBLAS's order, from its formula for the offset of each scale."""
    rows, columns = (
        -(-length // tile) * tile for length, tile in zip(table.shape, (128, 4), strict=True)
    )
    row, column = np.indices(table.shape)
    start = (row // 128 * (columns // 4) + column // 4) * 512
    stored = np.zeros(rows * columns, table.dtype)
    stored[start + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = table
    return stored.reshape(rows, columns)


def comfy_nvfp4(weight):
    parts, values = nvfp4(weight)
    codes = parts["weight"] >> 4 | parts["weight"] << 4
    return parts | {"weight": codes, "weight_scale": tiled(parts["weight_scale"])}, values


def comfy_mxfp8(weight):
    parts, values = fp8(weight, (1, 32), "weight_scale", exponents=True)
    return parts | {"weight_scale": tiled(parts["weight_scale"])}, values


def comfy_rotated(weight, bits):
    """ConvRot in groups of 16, then signed integers with a scale for each row."""
    four = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], "f4")
    rotation = np.kron(np.eye(weight.shape[1] // 16, dtype="f4"), np.kron(four, four) / 4)
    turned = weight @ rotation.T
    scales = np.abs(turned).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    codes = np.rint(turned / scales).astype(np.int8)
    values = (codes * scales) @ rotation
    if bits == 4:
        codes, scales = codes[:, ::2] & 15 | codes[:, 1::2] << 4, scales[:, 0]
    return {"weight": codes, "weight_scale": scales}, values
