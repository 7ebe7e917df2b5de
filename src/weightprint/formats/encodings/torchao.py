"""torchao's tensor subclasses in safetensors: `_weight_qdata` and its companions.

The header's metadata names each weight's class, without which the codes could mean anything.
"""

import re
import reprlib
from dataclasses import replace

from weightprint.formats.model import Matrix

from .markers import TORCHAO_CODES, parse_marker, require_known
from .packing import Group, Packing, UndecodableError, require_fit
from .scaled import FLOAT8, scaled_kind
from .scaled_layouts import micro_scaled, scaled

CLASSES = ("Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor", "MXTensor", "NVFP4Tensor")
ATTRIBUTES = (
    *("block_size", "target_dtype", "elem_dtype", "is_swizzled_scales"),
    # These concern the activations, the kernel or the dtype of the result.
    *("act_quant_kwargs", "activation_quantization", "mm_config", "kernel_preference"),
    *("use_triton_kernel", "dtype", "orig_dtype", "reduce_range"),
)


def torchao_matrices(group: Group) -> list[Matrix]:
    codes = group.codes
    if not codes.marker:
        raise UndecodableError("the header's metadata does not name its torchao class")
    marker = parse_marker(codes.marker)
    if (kind := marker.get("_type")) not in CLASSES:
        raise UndecodableError(f"torchao's {reprlib.repr(kind)} is not supported")
    attributes = require_known("torchao", marker.get("_data"), ATTRIBUTES)
    group, shape = replace(group, config={}), codes.shape
    if kind in ("MXTensor", "NVFP4Tensor"):
        group.expect("scale", optional=("multiplier",) * (kind == "NVFP4Tensor"))
        tiled = bool(attributes.get("is_swizzled_scales"))
        if kind == "MXTensor" and codes.dtype in FLOAT8:
            return micro_scaled(group, scaled_kind(codes.dtype), shape, tiled=tiled)
        is_four_bits = kind == "NVFP4Tensor" or "float4_e2m1" in str(attributes.get("elem_dtype"))
        require_fit(codes, is_four_bits and codes.dtype == "U8")
        name = "MX_FP4" if kind == "MXTensor" else "NV_FP4"
        return micro_scaled(group, name, (*shape[:-1], 2 * shape[-1]), tiled=tiled)
    group.expect("scale", optional=("zeros",) * (kind != "Float8Tensor"))
    require_fit(codes, codes.dtype in (FLOAT8 if kind == "Float8Tensor" else ("I8",)))
    # A convolution's scales may run along any of its axes.
    scale = group.parts["scale"]
    require_fit(scale, len(shape) < 4 or scale.size == 1 or scale.size == scale.shape[0])
    stated = block[-2:] if isinstance(block := attributes.get("block_size"), list) else None
    if narrow := re.search(r"'int([2-7])'", str(attributes.get("target_dtype"))):
        return scaled(group, f"INT{narrow[1]}", shape, stated=stated, layout={"codes": "bytes"})
    return scaled(group, scaled_kind(codes.dtype), shape, stated=stated)


TORCHAO_PACKING = Packing(
    lambda group: group.codes.name.endswith(TORCHAO_CODES),
    torchao_matrices,
    companions={"weight_per_tensor_scale": "multiplier"},
)
