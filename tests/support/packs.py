"""Packs taken apart and put together again from the documented format, with right checksums."""

import hashlib
import json
import struct


def split(content):
    """Each model as its directory entry, its record and the bytes of its arrays."""
    (length,) = struct.unpack_from("<Q", content, len(content) - 40)
    models, start = [], 16
    for entry in json.loads(content[-40 - length : -40])["models"]:
        body, start = content[start : start + entry["size"]], start + entry["size"]
        end = 8 + int.from_bytes(body[:8], "little")
        models.append([entry, json.loads(body[8:end]), bytearray(body[end:])])
    return models


def join(models, version=1):
    head, bodies, entries = b"\x89WPRINT\n" + struct.pack("<Q", version), [], []
    for entry, record, arrays in models:
        text = json.dumps(record).encode()
        bodies.append(body := struct.pack("<Q", len(text)) + text + arrays)
        entries.append(entry | {"size": len(body), "sha256": hashlib.sha256(body).hexdigest()})
    directory = json.dumps({"models": entries}).encode()
    tail = struct.pack("<Q", len(directory)) + hashlib.sha256(head + directory).digest()
    return b"".join([head, *bodies, directory, tail])
