import asyncio
import re
from pathlib import Path

import pytest

import weightprint
from tests.support.models import llama, save, tuned

PAGE = Path(__file__).parents[2] / "docs/flows.md"


@pytest.mark.server
def test_the_documented_flow_passes_a_fine_tune_and_fails_a_stranger(api, home, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec(example, scope := {"__name__": "example"})
    weightprint.index(save(tmp_path / "base", llama()))

    def check(name, tensors):
        return asyncio.run(scope["check_release"](str(save(tmp_path / name, tensors)), "base"))

    assert check("tuned", tuned(llama(), drift=0.05)) == pytest.approx(0.05, rel=0.1)
    with pytest.raises(ValueError, match="stranger is not trained from base: unrelated"):
        check("stranger", llama(5))
    assert "| stranger |" in api.catalogue(home)[0]["data"]
