"""A container and an encoding that the package knows nothing of work once they are registered."""

import json
from dataclasses import replace

import numpy as np
import pytest

import weightprint
from tests.support import command
from tests.support.models import llama, save, tuned
from weightprint.formats import containers, encodings
from weightprint.formats.encodings import groups
from weightprint.formats.encodings.base import Stride
from weightprint.formats.encodings.packing import Packing
from weightprint.formats.encodings.rounding import GridDecoder, RoundingGrid, integers
from weightprint.formats.model import Encoding, Header, Matrix, Span, StoredTensor
from weightprint.sources.spec import WEIGHT_SUFFIXES

BASE = llama(layers=2, dtype=np.float32)
LISTING_BYTES = 4096
FORMATS = ("cyclonedx", "openlineage", "mermaid", "dot", "csv")


class Toy(containers.Container):
    """A signature, the shapes as JSON, then float32 values in column-major order."""

    name = "toy"
    suffixes = (".toy",)

    def recognizes(self, start):
        return start == b"TOYMODEL"

    async def read_header(self, file, name, start):
        tensors, at = [], 8 + LISTING_BYTES
        for key, shape in json.loads(await file.read(8, LISTING_BYTES)).items():
            span = Span(name, at, 4 * int(np.prod(shape)))
            strides = (1, shape[0]) if len(shape) == 2 else ()
            tensors.append(StoredTensor(key, "F32", tuple(shape), span, strides))
            at += span.length
        return Header(tuple(tensors))


def write_toy(folder, tensors):
    folder.mkdir()
    listing = json.dumps({name: tensor.shape for name, tensor in tensors.items()})
    values = b"".join(tensor.tobytes("F") for tensor in tensors.values())
    (folder / "model.toy").write_bytes(b"TOYMODEL" + listing.ljust(LISTING_BYTES).encode() + values)
    return folder


class Ticks(GridDecoder):
    """Each value is a 16-bit count of its row's tick."""

    bits = 16

    def strides(self, matrix):
        return [Stride(1, 2), Stride(matrix.columns, 4)]

    def decode(self, window):
        return window.part(0, "I16").reshape(window.shape) * window.part(1, "F32")[:, None]

    def grid(self, window):
        return RoundingGrid(integers(-500, 500), window.part(1, "F32")[:, None, None])


def tick_matrices(group):
    group.expect("tick")
    shape, spans = group.codes.shape, (group.codes.span, group.parts["tick"].span)
    return [Matrix(group.name, shape, *shape, Encoding("TICKS"), spans)]


def in_ticks(tensors):
    stored = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 1}
    for name in tensors.keys() - stored.keys():
        tick, module = np.abs(tensors[name]).max(axis=1) / 500, name.removesuffix("weight")
        counts = np.rint(tensors[name] / tick[:, None]).astype(np.int16)
        stored |= {f"{module}counts": counts, f"{module}tick": tick}
    return stored


@pytest.fixture
def toys():
    containers.register(Toy())
    packing = Packing(
        lambda group: "tick" in group.parts, tick_matrices, ("counts",), {"tick": "tick"}
    )
    encodings.register("TICKS", Ticks(), packing)
    yield
    containers.CONTAINERS.pop()
    WEIGHT_SUFFIXES.remove(".toy")
    encodings.PACKINGS.remove(packing)
    del encodings.DECODERS["TICKS"]


def test_neither_is_read_before_it_is_registered(tmp_path):
    with pytest.raises(weightprint.FormatError):
        weightprint.index(write_toy(tmp_path / "toy", BASE))
    pair = weightprint.compare(save(tmp_path / "base", BASE), save(tmp_path / "t", in_ticks(BASE)))
    assert pair.verdict == "inconclusive"


def test_a_registered_container_is_found_read_and_verified(tmp_path, toys):
    base, copy = save(tmp_path / "base", BASE), write_toy(tmp_path / "copy", BASE)
    assert weightprint.verify(copy, base=base, expect="identical", exact=True).ok
    pair = weightprint.compare(base, write_toy(tmp_path / "tune", tuned(BASE)) / "model.toy")
    assert (pair.b, pair.kind, pair.drift) == ("tune", "modified", pytest.approx(0.05, rel=0.1))
    with weightprint.open_checkpoint(copy) as checkpoint:
        np.testing.assert_equal(checkpoint.load(), BASE)


@pytest.mark.parametrize("exact", [False, True])
def test_a_registered_encoding_is_decoded_and_held_to_its_rounding(tmp_path, toys, exact):
    base, copy = save(tmp_path / "base", BASE), save(tmp_path / "copy", in_ticks(BASE))
    honest = weightprint.verify(copy, base=base, expect="quantized", exact=exact)
    assert (honest.ok, honest.pair.upstream) == (True, "a")
    edited = save(tmp_path / "edited", in_ticks(tuned(BASE, 0.02)))
    assert weightprint.verify(edited, base=base, exact=exact).pair.kind == "modified"


def test_a_catalogue_outlives_the_encoding_of_one_of_its_models(tmp_path, toys, monkeypatch):
    tune = tuned(BASE)
    weightprint.index(save(tmp_path / "base", BASE), save(tmp_path / "ticked", in_ticks(BASE)))
    with monkeypatch.context() as without:
        without.delitem(encodings.DECODERS, "TICKS")
        without.setattr(groups, "PACKINGS", encodings.PACKINGS[1:])
        pairs = command.document("index", save(tmp_path / "tune", tune))["pairs"]
        [unsure] = [pair for pair in pairs if pair["verdict"] == "inconclusive"]
        assert (unsure["a"], unsure["b"]) == ("ticked", "tune")
        assert unsure["evidence"][0].startswith("ticked is stored as TICKS")
        assert ("base", "ticked") in {(e.parent, e.child) for e in weightprint.get_lineage().tree}
        found = weightprint.identify(tmp_path / "tune")
        assert [match.name for match in found.matches] == ["tune", "base"]
        assert [each.name for each in found.unread] == ["ticked"]
        for arguments in (
            ("lineage", "ticked"),
            ("descendants", "base"),
            ("decompose", "tune", "base", "ticked"),
            ("declare", "tune", "--parent", "ticked"),
            ("report", "-o", tmp_path / "all.html"),
            ("report", "base", "ticked", "-o", tmp_path / "pair.html"),
            *(("export", "--format", name) for name in FORMATS),
            ("export", "ticked", "--format", "model-card"),
        ):
            outcome = command.weightprint(*arguments)
            assert outcome.code == 0, (arguments, outcome.err)
    weightprint.index(tmp_path / "ticked", force=True)
    assert {pair.verdict for pair in weightprint.get_lineage().pairs} == {"related"}


def restride(monkeypatch, strides):
    """Make safetensors headers state the strides that this function gives for each tensor."""
    read_header = containers.Safetensors.read_header

    async def with_strides(*arguments):
        header = await read_header(*arguments)
        tensors = tuple(replace(tensor, strides=strides(tensor)) for tensor in header.tensors)
        return replace(header, tensors=tensors)

    monkeypatch.setattr(containers.Safetensors, "read_header", with_strides)


def test_row_major_strides_may_be_spelled_out(tmp_path, toys, monkeypatch):
    shapes = {"bias": (6,), "weight": (4, 6), "conv": (4, 1, 2, 3)}
    plain = {name: np.random.default_rng(0).random(shape, "f4") for name, shape in shapes.items()}
    strides = {"bias": (1,), "weight": (6, 1), "conv": (6, 99, 3, 1), "counts": (6, 1)}
    restride(monkeypatch, lambda tensor: strides.get(tensor.name.removeprefix("up."), (1,)))
    source = save(tmp_path / "m", plain | in_ticks({"up.weight": plain["weight"]}))
    with weightprint.open_checkpoint(source) as checkpoint:
        loaded = checkpoint.load()
    np.testing.assert_allclose(loaded.pop("up.weight"), plain["weight"], atol=0.001)
    np.testing.assert_equal(loaded, plain)


@pytest.mark.parametrize(
    ("strided", "strides", "name"),
    [("up.counts", (1, 4), "up.weight"), ("up.tick", (2,), "up.weight")],
)
def test_strided_packed_weights_are_refused(tmp_path, toys, monkeypatch, strided, strides, name):
    restride(monkeypatch, lambda tensor: strides if tensor.name == strided else ())
    tensors = in_ticks({"up.weight": np.ones((4, 6), "f4"), "norm": np.ones(6, "f4")})
    source = save(tmp_path / "m", tensors)
    with weightprint.open_checkpoint(source) as checkpoint, pytest.raises(weightprint.FormatError):
        checkpoint.tensor(name)
