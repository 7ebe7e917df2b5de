import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import (
    finish,
    gguf_key,
    gguf_string,
    gguf_tensor,
    header_of,
    names_in,
    plan,
    raw_gguf,
    write_gguf,
)
from tests.support.servers import RangeServer
from weightprint.errors import FormatError
from weightprint.formats import limits
from weightprint.formats.containers.gguf_header import split_strings
from weightprint.formats.model import Skipped, Span

ONE = struct.pack("<I", 1)


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def counts(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


MALFORMED = {
    "version 1, and only": raw_gguf(version=1),
    "version 4, and only": raw_gguf(version=4),
    "big-endian": raw_gguf(version=3 << 24),
    "truncated: its header alone needs at least 24 bytes": raw_gguf()[:20],
    "number of tensors is 1,099,511,627,776, over the limit": counts(1 << 40, 0),
    "number of keys and nested arrays is 1,099,511,627,776": counts(0, 1 << 40),
    "truncated: its header alone needs at least 24,024": counts(1000, 0),
    "needs at least 1,099,511,627": raw_gguf([gguf_key("k", 8, struct.pack("<Q", 1 << 40))]),
    "needs at least 4,398,046,511": raw_gguf([gguf_key("k", 9, array(6, 1 << 40))]),
    "needs at least 8,796,093,022": raw_gguf([gguf_key("k", 9, array(8, 1 << 40))]),
    "needs at least 1,099,511,62": raw_gguf(
        [gguf_key("k", 9, array(8, 2) + struct.pack("<Q", 1 << 40))], data=bytes(32)
    ),
    "nesting of an array is 17": raw_gguf([gguf_key("k", 9, array(9, 1) * 5000)]),
    "a key has the unknown value type 13": raw_gguf([gguf_key("k", 13, ONE)]),
    "an array has the unknown value type 13": raw_gguf([gguf_key("k", 9, array(13, 1))]),
    "duplicate key, 'k'": raw_gguf([gguf_key("k", 4, ONE)] * 2),
    "is not UTF-8": raw_gguf([gguf_key(b"\xff", 4, ONE)]),
    "general.alignment is 0": raw_gguf([gguf_key("general.alignment", 4, bytes(4))]),
    "general.alignment is 12": raw_gguf([gguf_key("general.alignment", 4, struct.pack("<I", 12))]),
    "general.alignment is '32'": raw_gguf([gguf_key("general.alignment", 8, gguf_string("32"))]),
    "duplicate tensor, 'w'": raw_gguf([], [gguf_tensor(), gguf_tensor(offset=32)], bytes(64)),
    "rank of 'w' is 5": raw_gguf([], [gguf_tensor(dims=(8, 1, 1, 1, 1))], bytes(32)),
    "do not fill Q4_0 blocks of 32": raw_gguf([], [gguf_tensor(dims=(16, 2), kind=2)], bytes(32)),
    "follows a gap": raw_gguf([], [gguf_tensor(offset=32)], bytes(64)),
    "overlaps": raw_gguf([], [gguf_tensor(), gguf_tensor("x", offset=16)], bytes(64)),
    "truncated: its header promises 96 bytes, but it has 95": raw_gguf(
        [], [gguf_tensor()], bytes(31)
    ),
    "has 1 trailing bytes": raw_gguf([], [gguf_tensor()], bytes(33)),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_each_malformed_file_has_its_own_message(cause):
    with pytest.raises(FormatError, match=f"^file: .*{cause}"):
        header_of(MALFORMED[cause])


def test_the_header_size_is_limited(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(FormatError, match=r"header's size in bytes is 2,04\d, over the limit"):
        header_of(raw_gguf([gguf_key("k", 8, gguf_string("x" * 2000))]))


@pytest.mark.parametrize("version", [2, 3])
def test_nested_arrays_and_missing_final_padding_are_read(version):
    nested = gguf_key("k", 9, array(9, 2) + array(4, 1) + ONE + array(8, 1) + gguf_string("a"))
    (tensor,) = header_of(raw_gguf([nested], [gguf_tensor(dims=(3,))], bytes(12), version)).tensors
    assert (tensor.shape, tensor.span.length) == ((3,), 12)


def test_an_unknown_type_is_skipped_as_unread():
    tensors = [gguf_tensor("new", (64, 4), kind=200), gguf_tensor("known", offset=96)]
    checkpoint = plan({"model.gguf": raw_gguf([], tensors, bytes(128))})
    assert names_in(checkpoint) == {"known"}
    assert checkpoint.skipped == (Skipped("new", "GGUF type 200 cannot be decoded", 256),)
    assert "cannot be decoded: new" in checkpoint.warnings[0]


def test_a_large_remote_header_takes_few_requests_and_little_more_than_its_bytes(tmp_path):
    tokens = [f"token{number}" for number in range(150_000)]
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": tokens}
    path = write_gguf(tmp_path / "m.gguf", {"w": np.ones((2048, 2048), "f4")}, keys=keys)
    with RangeServer(tmp_path) as server:
        (matrix,) = plan(f"{server.url}/m.gguf").matrices
    assert matrix.spans[0].offset == path.stat().st_size - 4 * 2048**2
    assert sum(request.path == "/m.gguf" for request in server.log) <= 6
    assert server.bytes_sent < 1.5 * matrix.spans[0].offset


Type = gguf.GGUFValueType
SIZED_TYPES = [kind for kind in gguf.GGML_QUANT_SIZES if kind.name != "Q8_1"]
values = st.one_of(
    *(st.tuples(st.integers(0, 127), st.just(t)) for t in Type if "INT" in t.name),
    st.tuples(st.floats(width=32, allow_nan=False), st.sampled_from([Type.FLOAT32, Type.FLOAT64])),
    st.tuples(st.booleans(), st.just(Type.BOOL)),
    st.tuples(st.text(min_size=1), st.just(Type.STRING)),
    st.tuples(st.lists(st.integers(-9, 9), min_size=1), st.just(Type.ARRAY)),
    st.tuples(st.lists(st.text(), min_size=1), st.just(Type.ARRAY)),
)
tensors = st.tuples(
    st.sampled_from(SIZED_TYPES), st.lists(st.integers(1, 3), min_size=1, max_size=4)
)


@given(
    keys=st.dictionaries(st.text(min_size=1, max_size=9), values, max_size=5),
    tensors=st.dictionaries(st.text(min_size=1, max_size=9), tensors, min_size=1, max_size=5),
    alignment=st.sampled_from([8, 32, 64, 4096]),
)
def test_agrees_with_the_official_reader(tmp_path_factory, keys, tensors, alignment):
    path = tmp_path_factory.getbasetemp() / "property.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(alignment)
    for key, (value, kind) in keys.items():
        writer.add_key_value(key, value, kind)
    for name, (kind, shape) in tensors.items():
        stored = np.zeros([*shape[:-1], shape[-1] * gguf.GGML_QUANT_SIZES[kind][1]], np.uint8)
        writer.add_tensor(name, stored, raw_dtype=kind)
    finish(writer)

    header, reader = header_of(path.read_bytes()), gguf.GGUFReader(path)

    assert [(t.name, t.dtype, t.shape, t.span.offset, t.span.length) for t in header.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in reader.tensors
    ]
    for key in keys:
        found = header.metadata[key]
        if isinstance(found, Span):
            found = split_strings(path.read_bytes()[found.offset :][: found.length], 1000)
        assert (list(found) if isinstance(found, tuple) else found) == reader.fields[key].contents()
