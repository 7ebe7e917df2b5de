import subprocess
import sys

import ml_dtypes
import pytest

from tests.support.models import llama, save
from weightprint.formats.encodings.base import DTYPES
from weightprint.formats.encodings.floats import FLOATS


@pytest.mark.parametrize("kind", FLOATS)
def test_the_table_of_floats_agrees_with_ml_dtypes(kind):
    decoder, limits = FLOATS[kind], ml_dtypes.finfo(DTYPES["F32" if kind == "F64" else kind])
    assert decoder.bits == 8 * DTYPES[kind].itemsize
    assert (decoder.epsilon, decoder.smallest_step) == (limits.eps, limits.smallest_subnormal)


def test_indexing_bf16_does_not_pay_for_importing_ml_dtypes(tmp_path):
    code = "import sys, weightprint; weightprint.index(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, save(tmp_path / "model", llama(layers=1))]
    assert "ml_dtypes" not in subprocess.check_output(command, text=True).split()
