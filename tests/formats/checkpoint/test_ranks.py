"""One rank's file is neither a model nor a copy of one."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.checkpoints import names_in, plan
from weightprint import FormatError
from weightprint.formats.checkpoint.ranks import ranks_among

HALF = {"layers.0.attention.wq.weight": np.ones((4, 8), np.float32)}


@pytest.mark.parametrize(
    "pattern",
    [
        "model-rank-{}-part-0.safetensors",
        "consolidated.0{}.safetensors",
        "model{}-mp2.safetensors",
        "rank{}.safetensors",
    ],
)
def test_ranks_are_refused_together_and_singly_but_a_lone_one_is_whole(tmp_path, pattern):
    first, second = (tmp_path / pattern.format(rank) for rank in range(2))
    save_file(HALF, first)
    assert names_in(plan(tmp_path)) == set(HALF)
    save_file(HALF, second)
    for source in (tmp_path, first, second):
        with pytest.raises(FormatError, match="ranks of one model"):
            plan(source)


def test_ranks_by_their_names():
    ranks = ["consolidated.00.pth", "consolidated.01.pth", "model-rank-3-part-0.safetensors"]
    ranks += ["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"]
    others = ["rank16.safetensors", "lora-rank-8.safetensors", "consolidated.safetensors"]
    assert ranks_among([*ranks, *others]) == ranks


def test_a_flat_fsdp_parameter_is_refused_by_name(tmp_path):
    flat = {"layers.0._fsdp_wrapped_module._flat_param": np.ones(64, np.float32)}
    save_file(flat, tmp_path / "model.safetensors")
    with pytest.raises(FormatError, match="flat FSDP parameter"):
        plan(tmp_path)
