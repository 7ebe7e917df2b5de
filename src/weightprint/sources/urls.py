"""The parts of a URL that may hold a secret: its password and its query.

Each parameter of a query is one of three things. One that is known to name a file is kept. One
that is known to grant access is dropped, so a URL that is signed again is the same source. Any
other may be either, so it is withheld: a digest stands for it, which tells URLs apart but cannot
be requested.
"""

import hashlib
import re
from functools import lru_cache
from urllib.parse import unquote

WITHHELD = "weightprint-withheld"
"""The key of the digest."""
# Slow, so that a weak password cannot be found by trying many.
DIGEST_ROUNDS = 100_000

# All that catalogues before revision 0003 kept of a query.
_FIRST_KEYS = {"id", "file", "filename", "path", "ref", "revision", "version", "versionid"}
_NAMING_KEYS = _FIRST_KEYS | {"model", "name"}
_OTHER_PUBLIC_KEYS = {"alt", "format", "generation", WITHHELD}
_SWITCH = re.compile(r"[\w-]+=(0|1|true|false)", re.IGNORECASE)
_NESTED = re.compile(r"\?|://.*@|;.*=")
_SIGNING_KEY = re.compile(
    r"sig|signature|expires|x-(amz|goog|oss)-.+|(aws|oss)accesskeyid|googleaccessid|temp_url_.+"
    r"|response-(content|cache|expires).*|x-id|api[-_]?key|(access|private|security)[-_]token"
)
# These have other meanings too, so they count only beside the key that marks their scheme.
_SIGNING_KEYS_BESIDE = {
    "key-pair-id": re.compile(r"policy"),  # CloudFront
    "sv": re.compile(r"s[a-z]{1,2}|sk[a-z]*[ot]id|s[a-z]+oid|scid|rsc[a-z]"),  # Azure
}
_USER = re.compile(r"[^/?#]*@")
_AUTHORITY = re.compile(r"(?:[^/?#]*@)?(?P<host>\[[^\]]*\]|[^/?#:]*)(?::(?P<port>[^/?#]*))?")
_LATER_HOST = re.compile(r"@([\w.-]+\.[a-z]{2,}|\d+(\.\d+){3}|localhost|[\w.-]+:\d+)(:\d+)?(/|$)")


def has_unescaped_password(rest: str) -> bool:
    """Whether a `/`, `?` or `#` in a password hides the host. `rest` is what follows `://`."""
    authority = _AUTHORITY.match(rest)
    assert authority
    host, port, after = authority["host"], authority["port"], rest[authority.end() :]
    if "@" not in after or ":" not in authority[0] or host.startswith("["):
        return False
    if port is not None and not port.isdecimal():
        return True
    # `me:123/456@example.com/` also reads as a host and a port.
    return "." not in host and host != "localhost" and bool(_LATER_HOST.search(after))


def without_password(rest: str, *, keep_user: bool) -> str:
    """`keep_user` keeps a name that comes without a password: Azure names its container so."""
    if has_unescaped_password(rest):
        return rest.partition("@")[2] if rest.count("@") == 1 else "..."
    user = _USER.match(rest)
    return rest[user.end() :] if user and (":" in user[0] or not keep_user) else rest


def public_query(query: str, *, path_names_it: bool) -> str:
    """The query with its secrets dropped or withheld.

    Args:
        path_names_it: The path is that of a file or a folder, not of a program that serves many.
    """
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&") if pair]
    keys = {key for key, _ in pairs}
    signing = [_SIGNING_KEY, *(each for key, each in _SIGNING_KEYS_BESIDE.items() if key in keys)]
    dropped = {key for key in keys if any(each.fullmatch(key) for each in signing)}
    dropped.add("key-pair-id")
    # In a sharing link, the token is all that says which file is meant.
    if path_names_it or keys & _NAMING_KEYS:
        dropped.add("token")
    pairs = [(key, pair) for key, pair in pairs if key not in dropped]
    kept = [pair for key, pair in pairs if _is_public(key, pair)]
    withheld = [pair for _, pair in sorted(pairs, key=lambda each: each[0]) if pair not in kept]
    return "&".join([*kept, f"{WITHHELD}={_digest('&'.join(withheld))}"] if withheld else kept)


def _is_public(key: str, pair: str) -> bool:
    is_known = key in _NAMING_KEYS or key in _OTHER_PUBLIC_KEYS
    return (is_known and not _NESTED.search(unquote(pair))) or bool(_SWITCH.fullmatch(pair))


@lru_cache(maxsize=256)
def _digest(text: str) -> str:
    secret = text.encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", secret, WITHHELD.encode(), DIGEST_ROUNDS, 8).hex()


def is_withheld(url: str) -> bool:
    return bool(re.search(rf"[?&]{WITHHELD}=", url))


def query_suffix(location: str) -> str:
    """What a location's query adds to a default name: `-a` for `?model=a`."""
    pairs = (pair.partition("=") for pair in location.partition("?")[2].split("&"))
    values = [value for key, _, value in pairs if key.lower() in {*_NAMING_KEYS, WITHHELD}]
    return "".join("-" + re.sub(r"[^\w.]+", "-", unquote(value)) for value in values)


def legacy_location(location: str) -> str:
    """The location as catalogues before revision 0003 kept it: with less of its query."""

    def shorten(query: re.Match[str]) -> str:
        pairs = query[1].split("&")
        kept = [pair for pair in pairs if pair.partition("=")[0].lower() in _FIRST_KEYS]
        return f"?{'&'.join(kept)}" if kept else ""

    return re.sub(r"\?(.*)", shorten, location) if "://" in location else location
