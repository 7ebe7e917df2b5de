"""The parts of a URL that may hold a secret: its user, its password and its parameters.

Each parameter of a query is one of three things. One that is known to name a file is kept. One
that is known to grant access is dropped, so a URL that is signed again is the same source. Any
other may be either, so it is withheld: a digest stands for it, which tells URLs apart but cannot
be requested. A user is withheld likewise.

No list of keys is right for every server, and a dropped secret may yet choose the file. So see
also `identity_under`, and `spec.kept_apart`.
"""

import hashlib
import re
from collections.abc import Sequence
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
    r"|jsessionid"
)
# These have other meanings too, so they count only beside the keys that mark their scheme.
_SIGNING_KEYS_BESIDE = {
    ("key-pair-id",): re.compile(r"policy"),  # CloudFront
    ("sv", "sig"): re.compile(r"s[a-z]{1,2}|sk[a-z]*[ot]id|s[a-z]+oid|scid|rsc[a-z]"),  # Azure
}
_USER = re.compile(r"[^/?#]*@")
_AUTHORITY = re.compile(r"(?:[^/?#]*@)?(?P<host>\[[^\]]*\]|[^/?#:]*)(?::(?P<port>[^/?#]*))?")
_NO_USER_NAME = re.compile(r"localhost|\d+(\.\d+){3}")
_LATER_HOST = re.compile(
    r"@(\[[^\]]*\]|\d+(\.\d+){3}|([\w-]+\.)*[^\W\d][\w-]*\.?|[\w.-]+:\d+)(:\d+)?([/?#;]|$)"
)
_PATH_PARAMETER = re.compile(r";([^/;=]+=[^/;]*)")
# A digest, or Azure's stamp. Many servers make an ETag of a date and a size, which files can share.
_UNIQUE_MARK = re.compile(r"[0-9a-f]{32}|^0x[0-9a-f]{15}$", re.IGNORECASE)


def has_unescaped_password(rest: str) -> bool:
    """Whether a `/`, `?` or `#` in a password hides the host. `rest` is what follows `://`."""
    authority = _AUTHORITY.match(rest)
    assert authority
    host, port, after = authority["host"], authority["port"], rest[authority.end() :]
    if "@" not in after or ":" not in authority[0] or host.startswith("["):
        return False
    if port is not None and not port.isdecimal():
        return True
    if _NO_USER_NAME.fullmatch(host) or ("@" in authority[0] and "." in host):
        return False
    # `first.last:123/456@intranet/` also reads as a host and a port.
    return bool(_LATER_HOST.search(after))


def without_password(rest: str, *, keep_user: bool) -> str:
    """`keep_user` keeps a name that comes without a password: Azure names its container so."""
    if has_unescaped_password(rest):
        return rest.partition("@")[2] if rest.count("@") == 1 else "..."
    user = _USER.match(rest)
    return rest[user.end() :] if user and (":" in user[0] or not keep_user) else rest


def user_of(rest: str) -> str:
    """The name before the host, if it is clear. Some servers take a token there."""
    user = None if has_unescaped_password(rest) else _USER.match(rest)
    return unquote(user[0][:-1].partition(":")[0]) if user else ""


def split_parameters(path: str) -> tuple[str, list[str]]:
    """A web path without each `;key=value` that may be secret, and those."""
    hidden = []

    def keep(parameter: re.Match[str]) -> str:
        if _is_public(parameter[1].partition("=")[0].lower(), parameter[1]):
            return parameter[0]
        hidden.append(parameter[1])
        return ""

    return _PATH_PARAMETER.sub(keep, path), hidden


def public_query(query: str, others: Sequence[str], *, path_names_it: bool) -> str:
    """The query with its secrets dropped or withheld.

    Args:
        others: More `key=value` pairs, from elsewhere in the URL. None of them may be public.
        path_names_it: The path is that of a file or a folder, not of a program that serves many.
    """
    pairs = [
        (pair.partition("=")[0].lower(), pair) for pair in [*query.split("&"), *others] if pair
    ]
    keys = {key for key, _ in pairs}
    signing = [_SIGNING_KEY]
    signing += [each for marks, each in _SIGNING_KEYS_BESIDE.items() if keys.issuperset(marks)]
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


def withholding(public: str, secret: str) -> str:
    """A URL's public form, with a digest of `secret` to tell it from others."""
    return f"{public}{'&' if '?' in public else '?'}{WITHHELD}={_digest(secret)}"


def identity_under(secret: str, identity: str | None, etag: str | None) -> str | None:
    """A file's identity, which holds under another secret only if its strong `etag` proves it."""
    if not secret or identity is None or _UNIQUE_MARK.search((etag or "").strip('"')):
        return identity
    return f"{identity}-{_digest(secret)}"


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
