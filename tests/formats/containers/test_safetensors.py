import io
import json
import pickle
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import entry, header_of, raw_safetensors
from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.containers.safetensors import DTYPE_BITS

EIGHT = bytes(8)
MALFORMED = {
    "is empty": b"",
    "truncated: any header needs 8 bytes, but it has 3": b"abc",
    "claims a header of 100,000,001 bytes, over the limit": struct.pack("<Q", 10**8 + 1) + b"{}",
    "truncated: its header alone needs 108 bytes, but it has 10": struct.pack("<Q", 100) + b"{}",
    "not valid UTF-8": raw_safetensors(b'{"\xff": 1}'),
    "header is not valid UTF-8": raw_safetensors({"\ud800": entry()}, EIGHT),
    "not valid JSON": raw_safetensors(b'{"w": '),
    "not a JSON object": raw_safetensors([]),
    "nesting is 100,000, over the limit": raw_safetensors(b"[" * 100_000),
    "values in the header is 2,000,002": raw_safetensors({"w": entry(shape=[1] * 2_000_000)}),
    "duplicate key, 'w'": raw_safetensors(b'{"w": {"dtype": "F32"}, "w": {"dtype": "I32"}}'),
    "__metadata__ must map strings": raw_safetensors({"__metadata__": {"step": 1}}),
    "'w' is not described by a JSON object": raw_safetensors({"w": 3}),
    "'w' has no dtype": raw_safetensors({"w": {"shape": [2], "data_offsets": [0, 8]}}, EIGHT),
    "'w' has no shape": raw_safetensors({"w": {"dtype": "F32", "data_offsets": [0, 8]}}, EIGHT),
    "'w' has no data_offsets": raw_safetensors({"w": {"dtype": "F32", "shape": [2]}}, EIGHT),
    "unknown dtype 'F24'": raw_safetensors({"w": entry("F24")}, EIGHT),
    r"unknown dtype \[\]": raw_safetensors({"w": entry([])}, EIGHT),
    "shape that is not": raw_safetensors({"w": entry(shape=[-1, -2])}, EIGHT),
    "shape that is not a list": raw_safetensors({"w": entry(shape=[2.0])}, EIGHT),
    "shape that is not a list of": raw_safetensors({"w": entry(shape=[2, True])}, EIGHT),
    "rank of 'w' is 9, over the limit": raw_safetensors({"w": entry(shape=[1] * 8 + [2])}, EIGHT),
    "not a begin and an end": raw_safetensors({"w": entry(offsets=(8, 0))}, EIGHT),
    "not a begin and an end, in": raw_safetensors({"w": entry(offsets=(0,))}, EIGHT),
    "does not end on a whole byte": raw_safetensors({"w": entry("F4", [3], (0, 2))}, bytes(2)),
    "needs 12 bytes, but its offsets span 8": raw_safetensors({"w": entry(shape=[3])}, EIGHT),
    "'w' follows a gap of 4 bytes": raw_safetensors({"w": entry(offsets=(4, 12))}, bytes(12)),
    "'x' overlaps the tensor before it by 4": raw_safetensors(
        {"w": entry(), "x": entry(offsets=(4, 12))}, bytes(12)
    ),
    "truncated: its header promises": raw_safetensors({"w": entry()}, bytes(7)),
    "has 2 trailing bytes": raw_safetensors({"w": entry()}, bytes(10)),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_each_malformed_file_has_its_own_message(cause):
    with pytest.raises(FormatError, match=f"^file: .*{cause}"):
        header_of(MALFORMED[cause])


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("model/weights.npy", "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (zipped(), "zip archive"),
        (pickle.dumps({"w": [1.0]}, protocol=2), "a pickle"),
        (pickle.dumps({"w": [1.0]}, protocol=4), "a pickle"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "ONNX"),
        (b"\x89HDF\r\n\x1a\n" + bytes(9), "HDF5"),
        (b"tjgg" + bytes(range(20)), "before GGUF"),
        (bytes(4096), "all zeros"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_file_are_named(content, kind):
    with pytest.raises(FormatError, match=kind):
        header_of(content)


def test_a_header_length_that_looks_like_a_signature_is_read():
    text = json.dumps({"w": entry()}).encode().ljust(0x120108)  # 08 01 12, as ONNX starts
    assert len(header_of(raw_safetensors(text, EIGHT)).tensors) == 1


def test_brackets_in_strings_are_not_nesting():
    metadata = {"workflow": '\\"' + "[{" * 600_000 + "\\"}
    header = header_of(raw_safetensors({"__metadata__": metadata, "[" * 99: entry()}, EIGHT))
    assert header.tensors[0].name == "[" * 99


def test_the_tensor_count_is_limited(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 3)
    entries = {f"w{n}": entry(shape=[0], offsets=(0, 0)) for n in range(3)}
    assert len(header_of(raw_safetensors({"__metadata__": {}, **entries})).tensors) == 3
    with pytest.raises(FormatError, match="number of tensors is 4, over the limit of 3"):
        header_of(raw_safetensors({**entries, "more": entry()}, EIGHT))


def ours(content):
    return {
        t.name: (t.dtype, list(t.shape), content[t.span.offset : t.span.offset + t.span.length])
        for t in header_of(content).tensors
    }


def official(content):
    tensors = safetensors.deserialize(content)
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in tensors}


shapes = st.lists(st.integers(0, 4), max_size=4)
dtypes = st.sampled_from(["f8", "f4", "f2", ml_dtypes.bfloat16, "i8", "i1", "u1", "u2", "?"])
names = st.text(max_size=12).filter("__metadata__".__ne__)


@given(
    st.dictionaries(names, st.tuples(shapes, dtypes), min_size=1, max_size=6),
    st.none() | st.dictionaries(names, names, min_size=1, max_size=2),
)
def test_agrees_with_the_official_reader_on_what_the_official_writer_wrote(tensors, metadata):
    rng = np.random.default_rng(0)
    arrays = {n: np.asarray(rng.uniform(0, 99, s)).astype(d) for n, (s, d) in tensors.items()}
    content = safetensors.numpy.save(arrays, metadata)
    assert ours(content) == official(content)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(DTYPE_BITS)), shapes, st.sampled_from([0] * 6 + [-1, 1])),
        max_size=3,
    ),
    st.sampled_from([0] * 6 + [-1, 1]),
)
def test_accepts_exactly_what_the_official_reader_accepts(tensors, spare):
    entries, end = {}, 0
    for number, (dtype, shape, slip) in enumerate(tensors):
        length = int(np.prod(shape)) * DTYPE_BITS[dtype] // 8
        entries[f"w{number}"] = entry(dtype, shape, (end + slip, end + slip + length))
        end += length
    data = np.random.default_rng(0).bytes(max(end + spare, 0))
    content = raw_safetensors(dict(reversed(entries.items())), data)
    try:
        expected = official(content)
    except safetensors.SafetensorError:
        with pytest.raises(FormatError):
            header_of(content)
    else:
        assert ours(content) == expected
