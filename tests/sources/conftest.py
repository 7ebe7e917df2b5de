import random
from dataclasses import replace

import pytest

from weightprint.sources import retries


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1e-6)


@pytest.fixture
def short_timeouts(request, monkeypatch):
    """By default only the first attempt is hurried, so that a busy machine loses no other."""
    timeouts = getattr(request, "param", (0.3, 5, 120))
    for name in ("FIRST_CONTACT", "OPENING", "READING"):
        monkeypatch.setattr(retries, name, replace(getattr(retries, name), timeouts=timeouts))


@pytest.fixture
def content():
    return random.Random(0).randbytes(300_000)


@pytest.fixture
def folder(tmp_path, content):
    path = tmp_path / "my-model"
    path.mkdir()
    (path / "model.safetensors").write_bytes(content)
    (path / "config.json").write_text("{}")
    return path
