import pytest

from weightprint.sources.spec import HubAddress, parse_hub_address, public_form


@pytest.mark.parametrize(
    ("spec", "public"),
    [
        ("https://h/m.gguf?X-Amz-Signature=s&X-Amz-Credential=c#s", "https://h/m.gguf"),
        ("HTTPS://token@h/a@b/m.gguf?sig=s", "HTTPS://h/a@b/m.gguf"),
        ("https://me:p@ss@h:8443/m", "https://h:8443/m"),
        ("https://h/download?id=7&token=s", "https://h/download?id=7"),
        ("s3://key:se/cret@bucket/m?versionId=3", "s3://bucket/m?versionId=3"),
        ("abfs://container@account.example/m", "abfs://container@account.example/m"),
        ("zip://m::https://h/a.zip?sig=s", "zip://m::https://h/a.zip"),
        ("simplecache::https://me:s@h/m?sig=s", "simplecache::https://h/m"),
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
        (" https://me:s@h/m?sig=s\n", "https://h/m"),
        ("see https://me:s@h/a?sig=s https://me:s@h/b", "see https://h/a https://h/b"),
        ("/cwd/https:/me:s@h/m?sig=s", "/cwd/https:/h/m"),
        ("https://mirror/https://me:s@h/m", "https://mirror/https://h/m"),
        ("/models/what?#1", "/models/what?#1"),
        ("org/name@v1", "org/name@v1"),
    ],
)
def test_public_form(spec, public):
    assert public_form(spec) == public_form(public) == public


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
