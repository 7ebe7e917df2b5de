import re

import pytest

from weightprint.sources.spec import HubAddress, parse_hub_address, public_form


@pytest.mark.parametrize(
    ("spec", "public"),
    [
        ("https://h/m.gguf?X-Amz-Signature=s&X-Amz-Credential=c#s", "https://h/m.gguf"),
        ("HTTPS://token@h/a@b/m.gguf?sig=s", "HTTPS://h/a@b/m.gguf?USER"),
        ("https://me:p@ss@h:8443/m", "https://h:8443/m?USER"),
        ("https://me:s@huggingface.co/org/name", "https://huggingface.co/org/name"),
        ("https://first.last:2024/s@models.example.com/m", "https://models.example.com/m"),
        ("https://first.last:2024/s@intranet/m", "https://intranet/m"),
        ("https://me:12/s@intranet", "https://intranet"),
        ("https://me:12?s@[::1]/m", "https://[::1]/m"),
        ("https://mirror/https://me:12/s@h/m", "https://mirror/https://h/m"),
        ("http://127.0.0.1:9000/m@main/", "http://127.0.0.1:9000/m@main/"),
        ("https://h.example/m@main/", "https://h.example/m@main/"),
        ("me:s@h.example/m", "h.example/m"),
        ("//me:s@h.example/m", "//h.example/m"),
        ("llama:7b@2", "llama:7b@2"),
        ("https://h/a;JSESSIONID=s/m.gguf;jsessionid=s", "https://h/a/m.gguf"),
        ("https://h/a;b/m;version=2", "https://h/a;b/m;version=2"),
        ("s3://bucket/a;b=c/m", "s3://bucket/a;b=c/m"),
        ("https://h/download?id=7&token=s", "https://h/download?id=7"),
        ("s3://key:se/cret@bucket/m?versionId=3", "s3://bucket/m?versionId=3"),
        ("abfs://container@account.example/m", "abfs://container@account.example/m"),
        ("zip://m::https://h/a.zip?sig=s", "zip://m::https://h/a.zip"),
        ("simplecache::https://me:s@h/m?sig=s", "simplecache::https://h/m?USER"),
        (
            "https://h/m?model=a&download=true&X-Goog-Signature=s",
            "https://h/m?model=a&download=true",
        ),
        ("https://h/m?sv=2024&se=1&sp=r&sr=b&skoid=o&sig=s", "https://h/m"),
        ("https://h/m?Policy=p&Signature=s&Key-Pair-Id=k", "https://h/m"),
        ("https://me:se/cret@h/m?sig=s", "https://h/m"),
        ("https://me:se?cr#et@h/m", "https://h/m"),
        ("https://me:12/34@h.example/m", "https://h.example/m"),
        ("https://me:s/e@h/m?to=a@b&sig=s", "https://..."),
        ("http://minio:9000/m@v1.2/", "http://minio:9000/m@v1.2/"),
        ("s3://bucket/run:1/m@2", "s3://bucket/run:1/m@2"),
        (" https://me:s@h/m?sig=s\n", "https://h/m?USER"),
        ("see https://me:s@h/a?sig=s https://me:s@h/b", "see https://h/a?USER https://h/b?USER"),
        ("/cwd/https:/me:s@h/m?sig=s", "/cwd/https:/h/m?USER"),
        ("https://mirror/https://me:s@h/m", "https://mirror/https://h/m"),
        ("/models/what?#1", "/models/what?#1"),
        ("org/name@v1", "org/name@v1"),
    ],
)
def test_public_form(spec, public):
    shown = public_form(spec)
    assert re.sub("weightprint-withheld=[0-9a-f]{16}", "USER", shown) == public
    assert public_form(shown) == shown


@pytest.mark.parametrize(
    "url",
    [
        "https://{}:pw@h/m",
        "https://{}@h/m",
        "ftp://{}:pw@h/m",
        "https://h/m;key={}",
        "https://h/get?model=a&sv=2&sha={}",
    ],
)
def test_users_and_unknown_parameters_tell_urls_apart(url):
    a, b = (public_form(url.format(value)) for value in ("hush-a", "hush-b"))
    assert a != b
    assert "hush" not in a + b
    assert public_form(url.format("hush-a").replace(":pw", ":new")) == a


@pytest.mark.parametrize(
    "query", ["key={}", "token={}", "{}", "id=7&part={}", "id=7;sig={}", "file=https://h/m?sig={}"]
)
def test_a_query_that_may_be_secret_is_withheld_but_tells_urls_apart(query):
    a, b = (public_form("https://h/download?" + query.format(v)) for v in ("hush-a", "hush-b"))
    assert a != b
    assert "hush" not in a + b
    assert public_form(a) == a
    assert public_form("https://h/download?Expires=9&" + query.format("hush-a")) == a


@pytest.mark.parametrize(
    ("spec", "revision", "path"),
    [
        ("org/Name-2.5", "main", ""),
        ("org/Name-2.5@refs/pr/3", "refs/pr/3", ""),
        ("org/Name-2.5@feature/x", "feature/x", ""),
        ("hf://org/Name-2.5/", "main", ""),
        ("hf://org/Name-2.5/q4/a b.gguf", "main", "q4/a b.gguf"),
        ("hf://org/Name-2.5@refs/pr/3/unet", "refs/pr/3", "unet"),
        ("https://huggingface.co/org/Name-2.5", "main", ""),
        ("https://hf.co/org/Name-2.5/blob/v1/a%20b.gguf?download=true", "v1", "a b.gguf"),
    ],
)
def test_hub_addresses(spec, revision, path):
    address = parse_hub_address(spec)
    assert address == HubAddress("org/Name-2.5", revision, path)
    assert parse_hub_address(str(address)) == address


@pytest.mark.parametrize(
    ("spec", "path"),
    [("gpt2", ""), ("hf://gpt2", ""), ("https://hf.co/gpt2", ""), ("hf://gpt2@main/onnx", "onnx")],
)
def test_bare_ids(spec, path):
    address = parse_hub_address(spec)
    assert address == parse_hub_address(str(address)) == HubAddress("gpt2", "main", path)


@pytest.mark.parametrize(
    "spec",
    [
        "./a",
        "a.gguf",
        "datasets/a",
        "https://hf.co/datasets/a/b/resolve/main/c.gguf",
        "./a/b",
        "a/b/",
        "a/b.gguf",
        "https://huggingface.co.example/a/b",
    ],
)
def test_not_hub_addresses(spec):
    assert parse_hub_address(spec) is None
