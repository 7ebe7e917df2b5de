"""ComfyUI's layouts. They have ModelOpt's tensor names, and only a marker tells them apart."""

import reprlib
from dataclasses import replace

from weightprint.formats.model import Matrix

from .markers import parse_marker, require_known
from .packing import Group, Packing, UndecodableError, require_fit
from .scaled import scaled_kind
from .scaled_layouts import Options, micro_scaled, scaled

CODE_DTYPES = {
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "mxfp8": "F8_E4M3",
    "nvfp4": "U8",
    "int8_tensorwise": "I8",
    "convrot_w4a4": "I8",
}
"""By `format`. Any of them may also be stored as plain bytes."""
OPTIONS = (
    *("format", "params", "convrot", "convrot_groupsize"),
    # These say how to multiply, or repeat what the shapes show.
    *("full_precision_matrix_mult", "linear_dtype", "quant_group_size", "group_size", "per_row"),
    *("orig_dtype", "orig_shape"),
)
DEFAULT_ROTATION = 256
ROTATIONS = (4, 16, 64, 256, 1024, 4096)
"""The sizes of ConvRot's Hadamard matrix: powers of four."""


def comfy_matrices(group: Group) -> list[Matrix]:
    marker = parse_marker(group.codes.marker or group.contents["marker"])
    nested = require_known("ComfyUI", marker.get("params", {}), OPTIONS)
    settings, layout = {**nested, **marker}, str(marker.get("format"))
    if layout not in CODE_DTYPES:
        raise UndecodableError(f"ComfyUI's {reprlib.repr(layout)} layout is not supported")
    require_known("ComfyUI", marker, OPTIONS)
    group.expect("scale", *("multiplier",) * (layout == "nvfp4"), optional=("marker",))
    codes, dtype = group.codes, CODE_DTYPES[layout]
    require_fit(codes, codes.dtype in (dtype, "U8"))
    group = replace(group, config={})
    is_nibbles = layout in ("nvfp4", "convrot_w4a4")
    shape = (*codes.shape[:-1], codes.shape[-1] * (2 if is_nibbles else 1))
    options: Options = {}
    if layout == "convrot_w4a4" or settings.get("convrot"):
        size = settings.get("convrot_groupsize", DEFAULT_ROTATION)
        if dtype != "I8" or size not in ROTATIONS or len(shape) != 2 or shape[1] % size:
            raise UndecodableError(f"a rotation in groups of {reprlib.repr(size)} does not fit it")
        options["rotation"] = int(size)
    if layout == "nvfp4":
        return micro_scaled(group, "NV_FP4", shape, tiled=True, codes="high-first")
    if layout == "mxfp8":
        return micro_scaled(group, "FP8_E4M3", shape, tiled=True)
    scale = group.parts["scale"]
    require_fit(scale, scale.size in (1, shape[0]) and scale.dtype != "U8")
    if layout == "convrot_w4a4":
        return scaled(group, "INT4", shape, layout=options | {"codes": "signed"})
    return scaled(group, scaled_kind(dtype), shape, layout=options)


COMFY_PACKING = Packing(
    lambda group: "marker" in group.parts or bool(group.codes.marker),
    comfy_matrices,
    companions={"comfy_quant": "marker"},
)
