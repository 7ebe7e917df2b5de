import ml_dtypes
import numpy as np
import pytest

import weightprint
from tests.support.checkpoints import assert_same, logical_values, names_in, plan
from tests.support.onnx import TYPES, field, graph, model, node, tensor, varint
from weightprint.errors import FormatError
from weightprint.settings import Settings
from weightprint.sources.memory import MemoryFile

W = np.random.default_rng(0).standard_normal((6, 8)).astype(np.float32)


def test_initializers_constants_and_subgraphs():
    nodes = [
        node("Constant", [], "c", attribute=field(5, tensor("", W * 2))),
        node("Constant", [], "epsilon", attribute=field(5, tensor("", np.array(1e-5, "f4")))),
        node("If", ["x"], "y", attribute=field(6, graph([tensor("branch", W * 3)]))),
    ]
    tensors = [tensor("half", W.astype("f2")), tensor("listed", W, 4), tensor("ids", np.arange(4))]
    expected = {"half": W.astype("f2"), "listed": W, "c": W * 2, "branch": W * 3}
    assert_same(logical_values({"model.onnx": model(tensors, nodes)}), expected)


def test_a_linear_layer_gets_its_orientation_and_its_name_back():
    nodes = [
        node("MatMul", ["x", "onnx::MatMul_7"], "a", "/layer.0/query/MatMul"),
        node("MatMul", ["a", "val_3"], "b", "node_MatMul_2"),
        node("Add", ["b", "dense.bias"], "c"),
        node("MatMul", ["c", "val_4"], "d"),
        node("MatMul", ["d", "projection"], "e", "/head/MatMul"),
    ]
    names = "onnx::MatMul_7", "val_3", "val_4", "projection"
    found = logical_values({"model.onnx": model([tensor(name, W) for name in names], nodes)})
    turned = dict.fromkeys(["layer.0.query.weight", "dense.weight", "val_4"], W.T)
    assert_same(found, turned | {"projection": W})


def test_external_data_lies_beside_the_model():
    content = model([tensor("w", W, location="data/w.bin", offset=16, length=W.nbytes)])
    files = {"onnx/model.onnx": content, "onnx/data/w.bin": bytes(16) + W.tobytes()}
    assert_same(logical_values(files), {"w": W})
    assert plan(files).files == tuple(files)


@pytest.mark.parametrize(
    ("external", "cause"),
    [
        ({"location": "../data"}, "not a file inside"),
        ({"location": "/data"}, "not a file inside"),
        ({"location": "absent"}, "absent, which is missing"),
        ({"location": "data", "offset": 1}, "truncated"),
        ({"location": "data", "offset": -1}, "no place"),
        ({"location": "data", "length": 8}, "needs 192 bytes"),
    ],
)
def test_bad_external_data_is_refused(external, cause):
    files = {"onnx/model.onnx": model([tensor("w", W, **external)])}
    with pytest.raises(FormatError, match=cause):
        plan(files | dict.fromkeys(["data", "onnx/data"], W.tobytes()))


@pytest.mark.parametrize("kind", [np.int8, np.uint8, ml_dtypes.float8_e4m3fn])
def test_other_quantized_weights_are_unread(kind):
    tensors = [
        tensor("w_quantized", abs(W).astype(kind)),
        tensor("w_scale", W[0]),
        tensor("b", W[1]),
    ]
    nodes = [node("DequantizeLinear", ["w_quantized", "w_scale"], "w")]
    checkpoint = plan({"model.onnx": model(tensors, nodes)})
    assert names_in(checkpoint) == {"b"}
    assert {e.name: e.unread_values for e in checkpoint.skipped} == {
        "w_quantized": 48,
        "w_scale": 0,
    }


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    ("kind", "zero", "scales", "operator"),
    [("u1", 131, 1, "Gather"), ("i1", -3, 8, "MatMulInteger"), ("i1", 0, 6, "DequantizeLinear")],
)
def test_eight_bit_weights_are_decoded(kind, zero, scales, operator, is_listed):
    codes, scale = (W * 20 + zero).astype(kind), np.arange(1, scales + 1, dtype="f4") / 8
    zeros = tensor("val_1_zero_point", np.full(scales, zero, kind))
    if is_listed:
        head = field(1, scales) + field(2, TYPES[codes.dtype.name]) + field(8, "val_1_zero_point")
        zeros = head + field(5, varint(zero % 2**64) * scales)
    tensors = [tensor("val_1_quantized", codes), tensor("val_1_scale", scale, 4), zeros]
    content = model(tensors, [node(operator, ["x", "val_1_quantized"], "y")])
    expected = (codes.astype("f4") - zero) * (scale[:, None] if scales == 6 else scale)
    expected = expected.T if operator == "MatMulInteger" else expected
    assert_same(logical_values({"model.onnx": content}), {"val_1": expected})


def test_the_header_is_read_without_the_weights(monkeypatch):
    fill, fetched = MemoryFile._fill, []
    monkeypatch.setattr(MemoryFile, "_fill", lambda *a: fetched.append(len(a[2])) or fill(*a))
    content = model([tensor(f"w{n}", np.ones((256, 1024), "f4")) for n in range(8)])
    assert len(plan({"model.onnx": content}).matrices) == 8
    assert sum(fetched) < len(content) / 100


def test_a_short_file_and_deep_graphs_are_refused():
    with pytest.raises(FormatError, match="truncated"):
        plan({"model.onnx": model([tensor("w", W)])[:-5]})
    nested = b""
    for _ in range(20):
        nested = node("If", ["x"], "y", attribute=field(6, graph(nodes=[nested])))
    with pytest.raises(FormatError, match="nesting"):
        plan({"model.onnx": model(nodes=[nested])})


@pytest.mark.hub
def test_an_export_on_the_hub_has_its_sources_weights(tmp_path):
    source, export = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
    pair = weightprint.compare(source, export, settings=Settings(home=tmp_path))
    assert (pair.verdict, pair.drift, pair.added) == ("related", 0, ())
    quantized = f"hf://{export}/onnx/model_quantized.onnx"
    assert (
        weightprint.compare(export, quantized, settings=Settings(home=tmp_path)).kind == "quantized"
    )


def test_parameters_that_the_exporter_merged_or_nested_get_their_names():
    nodes = [
        node("Identity", ["norm.0.weight"], "norm.1.weight"),
        node("Identity", ["norm.0.weight"], "/norm/Identity_output_0"),
        node("MatMul", ["x", "onnx::MatMul_7"], "a", "/layer.0/mlp/mlp.2/MatMul"),
    ]
    content = model([tensor("norm.0.weight", W[0]), tensor("onnx::MatMul_7", W)], nodes)
    expected = {"norm.0.weight": W[0], "norm.1.weight": W[0], "layer.0.mlp.2.weight": W.T}
    assert_same(logical_values({"model.onnx": content}), expected)


def test_a_weight_named_as_a_scale_is_read_in_a_quantized_model():
    nodes = [node("Mul", ["x", "norm.scale"], "a"), node("QuantizeLinear", ["a", "a_scale"], "b")]
    content = model([tensor("norm.scale", W[0]), tensor("a_scale", W[0, :1])], nodes)
    assert names_in(plan({"model.onnx": content})) == {"norm.scale"}


def test_the_gate_says_that_a_graph_changed_and_not_for_weights(tmp_path):
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)

    def written(name, operator="Relu", factor=1.0, values=weights):
        scalar = field(5, tensor("", np.array(factor, "f4")))
        nodes = [node("Constant", [], "c", attribute=scalar), node(operator, ["w", "c"], "y")]
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.onnx").write_bytes(model([tensor("w", values)], nodes))
        return tmp_path / name

    def changes(other):
        result = weightprint.verify(other, base=base, settings=Settings(home=tmp_path / "home"))
        return [(side.file, side.change) for side in result.side_files]

    base = written("base")
    assert changes(written("operator", "Tanh")) == [("(graph)", "changed")]
    assert changes(written("scalar", factor=2.0)) == [("(graph)", "changed")]
    assert changes(written("tuned", values=weights + np.float32(0.01))) == []
