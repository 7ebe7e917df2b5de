"""Name what a file is when it is not the checkpoint that it was taken for."""

import re

from weightprint.errors import FormatError

SNIFFED_BYTES = 256

PICKLE_ADVICE = (
    "Unpickling can run any code, so Weightprint never does it. Convert it to safetensors in a "
    "sandbox: safetensors.torch.save_file(torch.load(PATH, weights_only=True), 'model.safetensors')"
)
ONNX_ADVICE = (
    "Index the model it was exported from, or convert its initializers to safetensors: "
    "safetensors.numpy.save_file({t.name: onnx.numpy_helper.to_array(t) "
    "for t in onnx.load(PATH).graph.initializer}, 'model.safetensors')"
)
EXPORT_ADVICE = "Load it with its own framework, and convert the weights to safetensors."

FOREIGN_ENDINGS = {
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt", ".pkl"), ("pickle", PICKLE_ADVICE)),
    ".onnx": ("ONNX", ONNX_ADVICE),
    ".h5": ("HDF5", EXPORT_ADVICE),
    ".keras": ("Keras", EXPORT_ADVICE),
    ".msgpack": ("Flax", EXPORT_ADVICE),
    ".npz": ("NumPy", EXPORT_ADVICE),
}
"""Weight files that are not read: their format, and how to convert it."""

_SIGNATURES = {
    rb"(\xef\xbb\xbf)?version https://\S*(git-lfs|hawser)": "a Git LFS pointer, not the weights. "
    "Install git-lfs and run `git lfs pull` in the repository, or give the Hub id instead.",
    rb"(\.\./)*/?(\.git/)?annex/objects/": "a git-annex pointer, not the weights. "
    "Run `git annex get` on it.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": "an HTML or XML page, not the "
    "weights. The download probably met a login or error page; on the Hub, a file's own address "
    "has /resolve/ in place of /blob/.",
    rb"PK\x03\x04": "a zip archive. Unpack it, unless it is a PyTorch pickle, which is zipped too. "
    + PICKLE_ADVICE,
    rb"\x80[\x02-\x05][\x8a\x95c}(\]]": f"a pickle. {PICKLE_ADVICE}",
    rb"(?s)\x08[\x01-\x1f][\x12\x3a]": f"an ONNX model. {ONNX_ADVICE}",
    rb"\x89HDF": f"an HDF5 file. {EXPORT_ADVICE}",
    rb"\x93NUMPY": f"a NumPy array. {EXPORT_ADVICE}",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ": "compressed. Unpack it first.",
    rb"lmgg|fmgg|tjgg": "in a GGML format from before GGUF. Convert the model to GGUF again.",
    rb"\x00{16}": "all zeros at its start, as an unfinished download is. Download it again.",
}


def refuse_foreign(location: str, start: bytes) -> None:
    """Raise `FormatError` if these first bytes belong to a known kind of other file."""
    for signature, cause in _SIGNATURES.items():
        if re.match(signature, start):
            raise FormatError(f"{location}: this file is {cause}")
