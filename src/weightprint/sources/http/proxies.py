"""Which proxy the environment names for a URL.

httpx reads the environment only for a client that has no transport of its own, so its rules are
repeated here. One goes further: an address range matches all of its addresses, as in curl.
"""

import ssl
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network

import httpx

from weightprint.errors import MissingExtraError, UsageError

_VARIABLES = "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY"


def proxy_for(url: httpx.URL, proxies: Mapping[str, str]) -> str | None:
    """`proxies` is what `urllib.request.getproxies` gives."""
    proxy = proxies.get(url.scheme) or proxies.get("all")
    entries = filter(None, map(str.strip, proxies.get("no", "").split(",")))
    if not proxy or any(_exempts(entry, url) for entry in entries):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _exempts(entry: str, url: httpx.URL) -> bool:
    """Whether one entry of `NO_PROXY` covers a URL. An entry that cannot be parsed covers none."""
    with suppress(ValueError):
        network = ip_network(entry, strict=False)
        return ip_address(url.host) in network
    try:
        pattern = httpx.URL(entry if "://" in entry else f"all://{entry}")
        host = pattern.host
    except (httpx.InvalidURL, UnicodeError):
        return False
    if pattern.scheme not in ("all", url.scheme):
        return False
    if pattern.port not in (None, url.port or (443 if url.scheme == "https" else 80)):
        return False
    domain = host.removeprefix("*")
    if not domain:
        return host == "*" or "://" in entry
    if domain.startswith("."):
        return url.host.endswith(domain)
    has_subdomains = host != domain or "://" not in entry
    return url.host == domain or (has_subdomains and url.host.endswith(f".{domain}"))


def proxy_transport(proxy: str, tls: ssl.SSLContext) -> httpx.AsyncHTTPTransport:
    """No error quotes the proxy's URL, which may hold a password."""
    try:
        settings = httpx.Proxy(proxy, ssl_context=tls if proxy.startswith("https:") else None)
        return httpx.AsyncHTTPTransport(tls, proxy=settings)
    except ImportError:
        raise MissingExtraError(
            f"The SOCKS proxy in {_VARIABLES} needs another package: pip install 'httpx[socks]'"
        ) from None
    except (ValueError, httpx.InvalidURL):
        raise UsageError(
            f"The proxy in {_VARIABLES} is not a valid http, https, socks5 or socks5h URL."
        ) from None
