import anyio
import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize, quantize

from tests.support.base17 import DATA, expected_rows, parse
from tests.support.checkpoints import converted, logical_values, write_gguf
from tests.support.command import document, refusal, weightprint
from tests.support.edits import with_edited_rows, with_layers
from tests.support.models import llama, save, tuned
from tests.support.packing import packed
from tests.support.servers import RangeServer
from weightprint.pipeline.index.steps import index_model
from weightprint.pipeline.index.types import IndexRequest
from weightprint.store.store import Store

BASE = llama(layers=2, dtype=np.float32)
REFERENCE = (DATA / "tiny.stride1.bgz7").read_bytes()


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(source, folder, *options):
    document("bgz7", source, folder / "out.bgz7", *options)
    return (folder / "out.bgz7").read_bytes()


def make(folder, **models):
    for name, tensors in models.items():
        document("bgz7", save(folder / name, tensors), f"{name}.bgz7")


@pytest.mark.parametrize("stride", [1, 16])
def test_records_equal_the_original_indexers_with_the_true_count(stride, tmp_path):
    data = written(DATA / "tiny.safetensors", tmp_path, "--stride", stride)
    assert data[8:] == (DATA / f"tiny.stride{stride}.bgz7").read_bytes()[8:]
    assert len(parse(data)) == 4


def test_a_url_gives_the_same_file(tmp_path):
    with RangeServer(DATA) as server:
        assert written(f"{server.url}/tiny.safetensors", tmp_path)[8:] == REFERENCE[8:]


def test_the_first_axis_gives_the_rows_whatever_the_shape(tmp_path):
    shapes = {
        "mlp.bias": (1100,),
        "mlp.column": (1100, 1),
        "mlp.experts.weight": (3, 40, 50),
        "pos_embed": (1, 30, 64),
        "one_row": (1, 5000),
        "conv": (1, 40, 6, 6),
        "mlp.tall": (9000, 40),
    }
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(size=shape).astype(np.float16) for name, shape in shapes.items()}
    records = parse(written(save(tmp_path / "m", tensors, shards=3), tmp_path, "--stride", 2))
    for name, tensor in tensors.items():
        assert np.array_equal(records[name].rows, expected_rows(tensor, 2)), name


def test_gguf_is_decoded_with_its_dimensions_reversed(tmp_path):
    values, kind = BASE["model.layers.0.mlp.up_proj.weight"], GGMLQuantizationType.Q8_0
    source = write_gguf(tmp_path / "m.gguf", {"blk.0.ffn_up.weight": (values, "Q8_0")})
    record = parse(written(source, tmp_path))["blk.0.ffn_up.weight"]
    assert (record.kind, record.columns) == (1, 64)
    assert np.array_equal(record.rows, expected_rows(dequantize(quantize(values, kind), kind)))


def test_a_converters_row_order_is_undone(tmp_path):
    heads = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}
    source = write_gguf(tmp_path / "m.gguf", converted(BASE), keys=heads)
    rows = parse(written(source, tmp_path))["blk.1.attn_k.weight"].rows
    assert np.array_equal(rows, expected_rows(BASE["model.layers.1.self_attn.k_proj.weight"]))


@pytest.mark.parametrize("scheme", ["gptq4", "fp8-block", "nf4"])
def test_packed_weights_are_decoded_first(scheme, tmp_path):
    source = save(tmp_path / "m", packed(BASE, scheme)[0])
    records, values = parse(written(source, tmp_path)), logical_values(str(source))
    assert len(records) == 15
    assert all(np.array_equal(r.rows, expected_rows(values[name])) for name, r in records.items())


def test_a_failed_read_leaves_the_old_file(tmp_path):
    (out := tmp_path / "out.bgz7").write_bytes(b"old")
    source = save(tmp_path / "m", {"mlp": np.full((40, 40), np.nan, np.float32)})
    assert "NaN" in refusal("bgz7", source, out)
    assert out.read_bytes() == b"old"


def test_a_checkpoint_is_not_taken_for_the_output(tmp_path):
    file = save(tmp_path / "m", BASE) / "model.safetensors"
    assert "named like a checkpoint" in refusal("bgz7", file, file)
    assert "--stride" in refusal("bgz7", file, "out.bgz7", "--stride", 0)


def test_indexing_writes_a_file_a_shard_also_for_finished_shards(tmp_path):
    source, store = save(tmp_path / "m", BASE, shards=3), Store.open()
    whole = parse(written(source, tmp_path))
    for folder in ("first", "again"):
        model = anyio.run(index_model, store, IndexRequest(str(source), bgz7=folder))
        files = sorted((tmp_path / folder).iterdir())
        assert [file.name for file in files] == [f"model-0000{n}-of-00003.bgz7" for n in (1, 2, 3)]
        records = {name: r for file in files for name, r in parse(file.read_bytes()).items()}
        assert records.keys() == whole.keys()
        assert all(np.array_equal(records[name].rows, whole[name].rows) for name in whole)
        assert model.bytes_read == sum(tensor.nbytes for tensor in BASE.values())


def test_verdicts_claim_no_kind_and_no_direction(tmp_path):
    faint = {name: tensor / 100 for name, tensor in BASE.items()}
    up = "model.layers.0.mlp.up_proj.weight"
    others = {
        "same": (BASE, "related"),
        "tuned": (tuned(BASE), "related"),
        "part": ({up: BASE[up]}, "related"),
        "strange-part": ({up: llama(7, layers=2)[up]}, "inconclusive"),
        "pruned": (with_layers(BASE, [1]), "inconclusive"),
        "stranger": (llama(7, layers=2), "unrelated"),
        "wider": (llama(hidden=128, layers=2), "inconclusive"),
        "faint": (faint, "inconclusive"),
    }
    make(tmp_path, base=BASE, **{name: tensors for name, (tensors, _) in others.items()})
    for name, (_, verdict) in others.items():
        pair = document("compare", "base.bgz7", f"{name}.bgz7")
        assert (pair["verdict"], pair["kind"], pair["upstream"]) == (verdict, None, None), name


def test_drift_is_by_l1_and_the_diff_finds_the_edited_rows(tmp_path):
    name = "model.layers.1.self_attn.q_proj.weight"
    edited = with_edited_rows(BASE, name, [3, 9, 20], size=1.0)
    make(tmp_path, base=BASE, edited=edited)
    before, after = expected_rows(BASE[name]), expected_rows(edited[name])
    [changed] = [
        t for t in document("compare", "base.bgz7", "edited.bgz7")["tensors"] if t["drift"]
    ]
    assert (changed["b"], changed["rows_changed"]) == (name, 3)
    assert changed["drift"] == pytest.approx(np.abs(after - before).sum() / np.abs(before).sum())

    diff = document(
        "diff", "--pair", "base.bgz7", "edited.bgz7", "--pair", "base.bgz7", "base.bgz7"
    )
    [shift] = [shift for shift in diff["layers"] if shift["shifted"]]
    assert (shift["layer"], shift["projection"], shift["frequency"]) == (1, "q", 3 / 128)
    assert weightprint("report", "base.bgz7", "edited.bgz7", "-o", "page.html").code == 0


def test_the_original_indexers_count_is_accepted():
    pair = document("compare", DATA / "tiny.stride1.bgz7", DATA / "tiny.stride1.bgz7")
    assert (pair["verdict"], pair["drift"], len(pair["tensors"])) == ("related", 0, 4)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a bgz7 file"),
        (b"GGUF" + REFERENCE[4:], "not a bgz7 file"),
        (REFERENCE[:10], "ends inside record 1"),
        (REFERENCE[:20], "ends inside record 1"),
        (REFERENCE[:-34], "ends inside record 4"),
        (REFERENCE[:8] + b"\xff" * 40, "length of record 1's name"),
        (b"BGZ7\x03\0\0\0" + REFERENCE[8:], "more bytes after its 3 records"),
        (b"BGZ7\x08\0\0\0" + REFERENCE[8:] * 2, "two records are named"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_by_name(data, cause, tmp_path):
    (tmp_path / "bad.bgz7").write_bytes(data)
    message = refusal("compare", DATA / "tiny.stride1.bgz7", "bad.bgz7")
    assert "bad.bgz7" in message
    assert cause in message


def test_a_bgz7_file_is_not_compared_with_a_checkpoint():
    message = refusal("compare", DATA / "tiny.safetensors", DATA / "tiny.stride1.bgz7")
    assert "only with another bgz7 file" in message
