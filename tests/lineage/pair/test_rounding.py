import gguf
import numpy as np
import pytest

import weightprint
from tests.support.models import llama, save, tuned

BASE = {name: tensor for name, tensor in llama(dtype=np.float32).items() if tensor.ndim > 1}
Q4_0 = gguf.GGMLQuantizationType.Q4_0


def quantized(path, tensors):
    writer = gguf.GGUFWriter(path, "plain")
    for name, tensor in tensors.items():
        writer.add_tensor(name, gguf.quantize(tensor, Q4_0), raw_dtype=Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@pytest.mark.parametrize(("drift", "kind"), [(0, "quantized"), (0.05, "modified")])
def test_a_fine_tune_smaller_than_the_rounding_shows_in_all_matrices(tmp_path, drift, kind):
    save(tmp_path / "base", BASE)
    copy = quantized(tmp_path / "copy.gguf", tuned(BASE, drift))
    assert weightprint.compare(str(tmp_path / "base"), copy).kind == kind
