import json

import numpy as np

import weightprint
from tests.support import models
from tests.support.servers import RangeServer
from weightprint.cli import run


def test_json_gives_the_cost_of_the_selection(tmp_path, capsys):
    folder = models.save(tmp_path / "m", models.llama(), shards=2)
    assert run(["inspect", str(folder), "--include", "embedding", "--exclude", "x", "--json"]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert [(t["name"], t["shape"]) for t in found["tensors"]] == [
        ("model.embed_tokens.weight", [320, 64])
    ]
    assert found["dtypes"] == {"BF16": 1}
    assert (found["bytes_to_fetch"], found["bytes_as_float32"]) == (320 * 64 * 2, 320 * 64 * 4)
    assert printed.err == "Warning: 'x' matches no tensor.\n"


def test_a_long_list_is_folded_unless_all_is_asked_for(tmp_path, capsys):
    tensors = models.llama(layers=8) | {"[red]\x1b[2J": np.ones(2, "f4")}
    folder = models.save(tmp_path / "m", tensors)
    run(["inspect", str(folder)])
    folded = capsys.readouterr().out
    assert "model.layers.0.mlp.up_proj.weight +7" in folded
    assert "[red]" in folded
    assert "\x1b" not in folded
    run(["inspect", str(folder), "--all"])
    assert "model.layers.7.mlp.up_proj.weight" in capsys.readouterr().out


def test_no_weight_is_fetched_and_no_store_is_made(tmp_path, home):
    folder = models.save(tmp_path / "m", models.llama(hidden=256))
    with RangeServer(folder) as server:
        found = weightprint.inspect(f"{server.url}/model.safetensors")
    assert server.bytes_sent < found.bytes_to_fetch / 20
    assert not home.exists()
