"""How large a file may claim to be. Each limit is checked before anything is allocated for it."""

import posixpath
import re

from weightprint.errors import FormatError
from weightprint.sources.base import File

MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
MAX_TENSORS = 1_000_000  # seven times a trillion-parameter mixture of experts with its scales
MAX_FILES = 10_000  # the largest public checkpoints have a few hundred
MAX_RANK = 8  # video convolutions have 5 axes; GGUF itself stops at 4
MAX_ROW_WIDTH = 1 << 20  # four times the largest vocabulary, which a transposed head has as a row
MAX_ROWS = 1 << 26  # n-gram and recommender tables reach tens of millions
MAX_VECTOR_LENGTH = 1 << 22  # vectors are stored whole; the longest is a vocabulary's bias
MAX_NESTING = 16  # a valid header nests 3 deep
MAX_METADATA_VALUES = 1_000_000  # in a safetensors header; training tools write a few hundred
MAX_GGUF_VALUES = 100_000  # keys and nested arrays together; real files have under a hundred
MAX_HEADER_STEPS = 5_000_000  # a pickle's opcodes or ONNX's fields; a tensor takes about 30
MAX_REPEATS = 128  # of a model's bytes, by tensors that share them; a tied layer has some dozens
FREE_REPEATED_BYTES = 1 << 26  # besides, for the expanded masks of a small model
MAX_SIDE_FILE_BYTES = 100_000_000  # an index, config, card or tokenizer; the largest is a third
MAX_TOKENS = 1 << 21  # eight times the largest vocabulary


def check_limit(location: str, what: str, found: int, limit: int) -> None:
    if found > limit:
        raise FormatError(f"{location}: {what} is {found:,}, over the limit of {limit:,}.")


QUOTED_CHARACTERS = 200


def quoted(value: object) -> str:
    """A value from a file, short and free of control characters."""
    text = repr(value)
    return text if len(text) <= QUOTED_CHARACTERS else f"{text[:QUOTED_CHARACTERS]}..."


def stays_inside(name: str) -> bool:
    """Whether a path from a file is relative, and cannot lead out of that file's folder."""
    return name.isprintable() and not re.search(r"^$|^/|\\|:|(^|/)\.\.(/|$)", name)


def path_beside(location: str, file: str, name: str) -> str:
    """The source's name for a path that `file` gives relative to its own folder."""
    if not stays_inside(name):
        raise FormatError(
            f"{location}: it keeps weights in {quoted(name)}, "
            "which is not a file inside the model's folder."
        )
    return posixpath.normpath(posixpath.join(posixpath.dirname(file), name))


def truncated(file: File, promise: str, expected: int) -> FormatError:
    return FormatError(
        f"{file.location}: the file is truncated: {promise} {expected:,} bytes, but it has "
        f"{file.size:,}. Download it again, or wait until it is fully written."
    )


def trailing(file: File, expected: int) -> FormatError:
    return FormatError(
        f"{file.location}: the file has {file.size - expected:,} trailing bytes: its header "
        f"accounts for {expected:,} bytes, but it has {file.size:,}. Download it again."
    )
