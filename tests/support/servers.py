"""Loopback servers: a folder by ranges with seeded faults, a Hub, and S3.

with RangeServer(folder, faults=Faults(share=0.2)) as server:
    index(f"{server.url}/model.safetensors")
    server.bytes_sent, server.log
"""

import atexit
import hashlib
import json
import random
import re
import shutil
import socket
import struct
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from tests.support.processes import background, eventually

PIECE = 64 * 1024
FAULT_KINDS = ("hang-up", "reset", "short", "stall", "429", "500", "502", "503")


@dataclass
class Faults:
    """Fail the next requests as `script` says (None lets one pass), then `share` of the rest.

    Kinds: those of FAULT_KINDS, any status code, "silence", "no-range" and "wrong-range".
    """

    share: float = 0.0
    kinds: tuple = FAULT_KINDS
    script: list = field(default_factory=list)
    seed: int = 0
    stall_seconds: float = 0.2
    retry_after: str = "0"

    def __post_init__(self):
        self._random = random.Random(self.seed)
        self._script = deque(self.script)

    def draw(self):
        if self._script:
            return self._script.popleft()
        return self._random.choice(self.kinds) if self._random.random() < self.share else None


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    time: float
    fault: str | None = None
    start: int = 0
    sent: int = 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        self.server.owner.receive(self)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def start(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, headers=None, body=b""):
        self.start(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)

    def hang_up(self, reset=False):
        self.close_connection = True
        if reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256


class RangeServer:
    """Serves a folder. Every option is an attribute that a test may change while it runs.

    latency: seconds before each answer. rate: bytes a second on each connection.
    etags, ranges: False for a server that has none. token: the bearer token it demands.
    signature: the `?sig=` it demands. on_request: called with each `Request` first.
    tls: an `ssl.SSLContext` to serve HTTPS with.
    Override `describe` and `pieces` to serve files that are made on the fly.
    """

    def __init__(
        self,
        folder=None,
        *,
        faults=None,
        latency=0.0,
        rate=None,
        etags=True,
        ranges=True,
        token=None,
        signature=None,
        on_request=None,
        tls=None,
    ):
        self.folder = folder and Path(folder)
        self.faults = faults or Faults()
        self.latency, self.rate, self.etags, self.ranges = latency, rate, etags, ranges
        self.token, self.signature, self.on_request = token, signature, on_request
        self.tls = tls
        self.redirects = {}
        self.log = []
        self.most_at_once = self._at_once = 0
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def __enter__(self):
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.owner = self
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._listener.server_port}"
        if self.tls:
            self._listener.socket = self.tls.wrap_socket(self._listener.socket, server_side=True)
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._listener.shutdown()
        self._listener.server_close()

    @property
    def bytes_sent(self):
        return sum(request.sent for request in self.log)

    def describe(self, name):
        """The size and ETag of a file, or None if there is no such file."""
        if not (self.folder / name).is_file():
            return None
        status = (self.folder / name).stat()
        return status.st_size, f'"{status.st_mtime_ns:x}-{status.st_size:x}"'

    def pieces(self, name, start, stop):
        with (self.folder / name).open("rb") as file:
            file.seek(start)
            for at in range(start, stop, PIECE):
                yield file.read(min(PIECE, stop - at))

    def receive(self, handler):
        url = urlsplit(handler.path)
        headers = {name.lower(): value for name, value in handler.headers.items()}
        request = Request(
            handler.command, unquote(url.path), parse_qs(url.query), headers, time.monotonic()
        )
        with self._lock:
            request.fault = self.faults.draw()
            self.log.append(request)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        if self.on_request:
            self.on_request(request)
        time.sleep(self.latency)
        with self._lock:
            self._at_once -= 1
        if request.fault == "silence":
            self._closing.wait(self.faults.stall_seconds)
        if request.fault in ("hang-up", "silence"):
            handler.hang_up()
        elif request.fault and request.fault.isdigit():
            handler.reply(int(request.fault), {"Retry-After": self.faults.retry_after})
        elif self.token and headers.get("authorization") != f"Bearer {self.token}":
            handler.reply(401)
        elif self.signature and request.query.get("sig") != [self.signature]:
            handler.reply(403)
        elif request.path in self.redirects:
            handler.reply(302, {"Location": self.redirects[request.path]})
        else:
            self.answer(handler, request)

    def answer(self, handler, request):
        self.send_file(handler, request, request.path.lstrip("/"))

    def send_file(self, handler, request, name):
        found = ".." not in name.split("/") and self.describe(name)
        if not found:
            return handler.reply(404)
        size, etag = found
        status, start, stop, headers = 200, 0, size, {"ETag": etag} if self.etags else {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
        if asked and self.ranges and request.fault != "no-range":
            start, stop = int(asked[1]), min(size, int(asked[2] or size) + 1)
            if start >= size:
                return handler.reply(416, {"Content-Range": f"bytes */{size}"})
            start += request.fault == "wrong-range"
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
        handler.start(status, stop - start, headers)
        if request.method == "HEAD":
            return None
        cut = request.fault in ("reset", "short", "stall")
        request.start, began = start, time.monotonic()
        for piece in self.pieces(name, start, (start + stop) // 2 if cut else stop):
            request.sent += len(piece)
            if self.rate:
                time.sleep(max(0, began + request.sent / self.rate - time.monotonic()))
            handler.wfile.write(piece)
        if request.fault == "stall":
            self._closing.wait(self.faults.stall_seconds)
        return handler.hang_up(reset=request.fault == "reset") if cut else None


class HubServer(RangeServer):
    """A Hub for `HF_ENDPOINT`. Weights redirect to signed URLs on `cdn`, another origin.

    With `mirror=True` it serves them itself and gives no ETags.
    renamed: the present id for each old one. page: the entries in each page of a tree.
    """

    def __init__(self, scratch, *, mirror=False, **options):
        super().__init__(scratch, etags=not mirror, **options)
        self.mirror = mirror
        self.cdn = RangeServer(scratch, signature="secret-0")
        self.renamed, self.page = {}, 1000
        self._commits = {}

    def __enter__(self):
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self.cdn.__exit__()

    def publish(self, repository, folder, revision="main"):
        """Commit a copy of the folder, and return the commit."""
        commit = hashlib.sha1(str(len(self._commits)).encode()).hexdigest()
        shutil.copytree(folder, self.folder / commit)
        self._commits |= {(repository, revision): commit, (repository, commit): commit}
        return commit

    def expire_signatures(self):
        self.cdn.signature += "0"

    def describe(self, name):
        if found := super().describe(name):
            blob = b"blob %d\0" % found[0] + (self.folder / name).read_bytes()
            return found[0], f'"{hashlib.sha1(blob).hexdigest()}"'
        return None

    def answer(self, handler, request):
        raw = urlsplit(handler.path).path
        listing = re.fullmatch(r"/api/models/(.+?)/(?:revision|tree)/([^/]+)", raw)
        route = listing or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", raw)
        if route and route[1] in self.renamed:
            moved = handler.path.replace(f"/{route[1]}/", f"/{self.renamed[route[1]]}/", 1)
            return handler.reply(307, {"Location": moved})
        commit = route and self._commits.get((route[1], unquote(route[2])))
        if not commit:
            if route and (route[1], "main") in self._commits:
                return handler.reply(404, {"X-Error-Code": "RevisionNotFound"})
            if "authorization" in request.headers:
                return handler.reply(404, {"X-Error-Code": "RepoNotFound"})
            return handler.reply(401, {"X-Error-Message": "Invalid username or password."})
        if listing and "/tree/" in raw:
            return self._send_tree(handler, request, self.folder / commit)
        if listing:
            return handler.reply(200, body=json.dumps({"id": route[1], "sha": commit}).encode())
        name = f"{commit}/{unquote(route[3])}"
        path = self.folder / name
        if self.mirror or not path.is_file() or path.suffix not in (".safetensors", ".gguf"):
            return self.send_file(handler, request, name)
        headers = {
            "Location": f"{self.cdn.url}/{quote(name)}?sig={self.cdn.signature}",
            "X-Repo-Commit": commit,
            "X-Linked-Etag": f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"',
            "X-Linked-Size": path.stat().st_size,
        }
        return handler.reply(302, headers)

    def _send_tree(self, handler, request, root):
        paths = sorted(root.rglob("*") if request.query.get("recursive") else root.iterdir())
        stop = int(request.query.get("cursor", [0])[0]) + self.page
        entries = [
            {"type": "file" if path.is_file() else "directory", "path": str(path.relative_to(root))}
            for path in paths[stop - self.page : stop]
        ]
        link = f'<{self.url}{request.path}?recursive=true&cursor={stop}>; rel="next"'
        headers = {"Link": link} if stop < len(paths) else {}
        return handler.reply(200, headers, json.dumps(entries).encode())


_RESERVED = socket.socket()
_RESERVED.bind(("127.0.0.1", 0))
atexit.register(_RESERVED.close)


def closed_port():
    """Nothing listens on it, and no other test's server can be given it."""
    return _RESERVED.getsockname()[1]


def free_port():
    """For a server that cannot choose its own. It must be taken at once."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass(frozen=True)
class S3:
    """An S3 server that holds one empty bucket."""

    endpoint: str
    bucket: str = "models"

    @property
    def storage_options(self):
        return {"key": "dummy", "secret": "dummy", "endpoint_url": self.endpoint}

    @property
    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def filesystem(self):
        import s3fs

        return s3fs.S3FileSystem(**self.storage_options, use_listings_cache=False)


@contextmanager
def s3_server():
    """Run moto's server, or skip. It is a program, as its botocore cannot share s3fs's pin."""
    pytest.importorskip("s3fs", reason="the s3 extra is not installed")
    program = shutil.which("moto_server") or pytest.skip(
        "no S3 server: uv tool install 'moto[server]'"
    )
    command = [program, "-H", "127.0.0.1", "-p", "0"]
    with TemporaryDirectory() as folder, background(command, log := Path(folder, "log")) as process:

        def greeting():
            assert process.poll() is None, log.read_text()
            return re.search(r"Running on (http://127\.0\.0\.1:\d+)\D", log.read_text())

        s3 = S3(eventually(greeting, "moto_server to start")[1])
        s3.filesystem().mkdir(s3.bucket)
        yield s3
