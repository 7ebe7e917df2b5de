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
        "rank{}.safetensors",
        "tp{}_sharded_checkpoint.safetensors",
        "dp_rank_00_tp_rank_0{}_pp_rank_00.pt",
        "reshard-model_part-{}.pt",
        "pytorch_model_fsdp_rank{}.bin",
    ],
)
def test_ranks_are_refused_together_and_singly_and_a_lone_one_gets_a_warning(tmp_path, pattern):
    first, second = (tmp_path / pattern.format(rank) for rank in range(2))
    save_file(HALF, first)
    assert names_in(plan(tmp_path)) == set(HALF)
    assert "no other rank was found" in plan(first).warnings[0]
    save_file(HALF, second)
    for source in (tmp_path, first, second):
        with pytest.raises(FormatError, match="ranks of one model"):
            plan(source)


@pytest.mark.parametrize("pattern", ["model0-mp{}.safetensors", "model_world_size_{}_rank_0.pt"])
def test_a_name_that_counts_the_ranks_is_believed(tmp_path, pattern):
    whole, piece = (tmp_path / pattern.format(count) for count in (1, 8))
    for path in (whole, piece):
        save_file(HALF, path)
    assert not plan(whole).warnings
    with pytest.raises(FormatError, match="ranks of one model"):
        plan(piece)


def test_a_rank_with_a_folder_of_its_own(tmp_path):
    first, second = (tmp_path / f"mp_rank_0{rank}" for rank in range(2))
    for folder in (first, second):
        folder.mkdir()
        save_file(HALF, folder / "model_optim_rng.pt")
    assert "named as rank 0" in plan(first).warnings[0]
    with pytest.raises(FormatError, match="ranks of one model"):
        plan(second)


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
