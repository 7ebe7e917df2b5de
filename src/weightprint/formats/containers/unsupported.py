"""Name what a file is when it is not the checkpoint that it was taken for."""

import re

from weightprint.errors import FormatError

SNIFFED_BYTES = 256

_SAVING = (
    "safetensors.torch.save_file({k: v.clone().contiguous() for k, v in "
    "state.get('state_dict', state).items() if torch.is_tensor(v)}, 'model.safetensors')"
)
PICKLE_ADVICE = (
    "Unpickling can run any code, so Weightprint never does it. Convert it in a sandbox: "
    f"state = torch.load(PATH, 'cpu', weights_only=True); {_SAVING}"
)
TORCHSCRIPT_ADVICE = (
    "Loading it runs its code. Convert it in a sandbox: "
    f"state = torch.jit.load(PATH, 'cpu').state_dict(); {_SAVING}"
)
DISTRIBUTED_ADVICE = (
    "Load it as it was saved, in a sandbox, and save the whole state dict with torch.save."
)
EXPORT_ADVICE = "Load it with its own framework, and convert the weights to safetensors."

FOREIGN_ENDINGS = {
    ".bin": ("other", f"If torch.save wrote one, give its own path. If not: {EXPORT_ADVICE}"),
    ".pkl": ("pickle", f"If torch.save wrote one, give its own path. If not: {EXPORT_ADVICE}"),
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
    rb"PK\x03\x04": "a zip archive. Unpack it.",
    rb"\./\./@PaxHeader": f"a tar archive. If an early PyTorch wrote it: {EXPORT_ADVICE}",
    rb"\x80[\x02-\x05][\x8a\x95c}(\]]": f"a pickle that torch.save did not write. {EXPORT_ADVICE}",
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
