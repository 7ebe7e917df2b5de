import os
import sys

import httpx
import pytest

from tests.support.servers import RangeServer, closed_port
from weightprint.errors import MissingExtraError, TransientSourceError, UsageError
from weightprint.sources.http.proxies import proxy_for
from weightprint.sources.resolve import open_source

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def server(folder):
    with RangeServer(folder) as server:
        yield server


@pytest.fixture
def proxy(folder, monkeypatch):
    """It answers for the server, as a caching proxy does."""
    with RangeServer(folder) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        yield proxy


async def read(server):
    async with open_source(f"{server.url}/model.safetensors") as source:
        return await (await source.open(source.selected)).read(100, 50)


@pytest.mark.parametrize(
    ("no_proxy", "is_direct"),
    [
        ("", False),
        ("::1,fd00::/8,[::1]:80,a:b:c", False),
        ("10.0.0.0/8,https://127.0.0.1,127.0.0.1:1", False),
        ("localhost,*", True),
        ("http://127.0.0.1", True),
        ("127.0.0.1/32", True),
        ("fd00::/8, 127.0.0.0/8", True),
    ],
)
async def test_no_proxy(server, proxy, content, monkeypatch, no_proxy, is_direct):
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert await read(server) == content[100:150]
    assert (bool(server.log), bool(proxy.log)) == (is_direct, not is_direct)


@pytest.mark.parametrize(
    ("entry", "direct", "proxied"),
    [
        ("::1", "http://[::1]:8000", "http://[::2]"),
        ("[::1]:8000", "http://[::1]:8000", "http://[::1]"),
        ("fd00::/8", "http://[fd00::7]", "http://[fe00::7]"),
        ("Example.com", "http://example.com", "http://anexample.com"),
        ("example.com", "http://a.example.com", "http://example.com.test"),
        (".example.com", "http://a.example.com", "http://example.com"),
        ("*.example.com", "http://a.example.com", "http://example.com"),
        ("example.com:443", "https://example.com", "https://example.com:8443"),
        ("http://example.com", "http://example.com:81", "http://a.example.com"),
        ("http://", "http://example.com", "https://example.com"),
    ],
)
def test_what_an_entry_covers(entry, direct, proxied):
    proxies = {"all": "proxy:3128", "no": entry}
    assert proxy_for(httpx.URL(direct), proxies) is None
    assert proxy_for(httpx.URL(proxied), proxies) == "http://proxy:3128"


async def test_a_proxys_password_goes_to_the_proxy(server, proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("http://", "me:hush@"))
    await read(server)
    assert proxy.log[0].headers["proxy-authorization"].startswith("Basic ")


@pytest.mark.parametrize(
    ("scheme", "error", "advice"),
    [
        ("socks5", MissingExtraError, r"pip install 'httpx\[socks\]'"),
        ("socks4", UsageError, "ALL_PROXY is not a valid"),
        ("http", TransientSourceError, "the proxy for 127.0.0.1 failed"),
    ],
)
async def test_a_proxy_that_cannot_be_used(server, monkeypatch, scheme, error, advice):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:hush@127.0.0.1:{closed_port()}")
    with pytest.raises(error, match=advice) as raised:
        await read(server)
    assert "hush" not in str(raised.value)
    assert not server.log
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    await read(server)
