"""Models as the Hub's client and Ollama keep them."""

import hashlib
import json

from tests.support.checkpoints import LLAMA_KEYS, converted, write_gguf
from tests.support.models import save


def cache_snapshot(cache, repository, commit, tensors, *, main=True):
    """A snapshot is a folder of links into `blobs`."""
    top = cache / f"models--{repository.replace('/', '--')}"
    snapshot = top / "snapshots" / commit
    for folder in (snapshot, top / "blobs", top / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    (snapshot / "config.json").write_text("{}")
    if tensors:
        save(snapshot, tensors)
    for file in list(snapshot.iterdir()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        file.replace(top / "blobs" / digest)
        file.symlink_to(f"../../blobs/{digest}")
    if main:
        (top / "refs/main").write_text(commit)
    return snapshot


def ollama_model(store, path, tensors, layers=("template", "params")):
    """Write the blob and the manifest of HOST/NAMESPACE/MODEL/TAG, and return the manifest."""
    manifest = store / "manifests" / path
    for folder in (store / "blobs", manifest.parent):
        folder.mkdir(parents=True, exist_ok=True)
    file = write_gguf(store / "pulled", converted(tensors), keys=LLAMA_KEYS)
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    file.replace(store / "blobs" / f"sha256-{digest}")
    digests = dict.fromkeys(layers, "0" * 64) | {"model": digest}
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{value}"}
        for kind, value in digests.items()
    ]
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
