"""The text that names a source: what it points to, its form without secrets, and a default name."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from weightprint.errors import SourceError, UsageError
from weightprint.grouping import grouped
from weightprint.sources.urls import (
    has_unescaped_password,
    is_withheld,
    public_query,
    split_parameters,
    user_of,
    withholding,
    without_password,
)

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+)(::\w+)*://(?P<rest>.*)", re.DOTALL)
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf(\?|$))")
WEIGHT_SUFFIXES = {".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".onnx"}
"""Of the formats that are read. Registering a container adds its own."""
PACK_SUFFIX = ".wprint"
_OTHER_SUFFIXES = (".json", ".bgz7", "/.metadata", PACK_SUFFIX)
_STOCK_STEM = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model|consolidated|weights")
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
"""The optional dependency that reads each scheme."""
# A URL that has passed through `pathlib` has lost a slash.
_URL_START = re.compile(r"(?P<scheme>\b\w+(?=://)|(?i:\bhttps?)(?=:/))://?")
# fsspec chains URLs, as in `zip://model::https://host/file.zip`.
_BETWEEN_URLS = re.compile(r"(::|\s)(?=\w+://)")
_LOGIN_WITHOUT_SCHEME = re.compile(r"^(//)?[^\s/\\:@]+:[^\s/\\]*@(?=[\w.-]+(:\d+)?/)")
APART = "#weightprint-apart"
"""Ends a web URL whose secrets are part of its location. A fragment is never sent."""
_HUB_SNAPSHOT = re.compile(r".*(?:^|/)models--([^/]+)/snapshots/[^/]+(/.*)?", re.DOTALL)


def scheme_of(spec: str) -> str | None:
    """A URL's scheme in lower case, or None for a path or a Hub id."""
    url = _URL.fullmatch(spec.lstrip())
    return url["scheme"].lower() if url else None


def is_web(spec: str) -> bool:
    return scheme_of(spec) in ("http", "https")


def is_mlflow_address(spec: str) -> bool:
    return bool(re.match(r"\s*models:/(?!/)", spec))


def local_path(spec: str) -> Path | None:
    """The path that `spec` spells, or None for a remote URL or other text with one in it."""
    if scheme_of(spec) == "file":
        # file:///C:/models names a drive, and file://localhost/ this machine.
        spec = re.sub(r"(?i)^\s*file://(localhost(?=/))?(/(?=[a-z]:))?", "", unquote(spec))
    elif (
        is_mlflow_address(spec)
        or scheme_of(spec)
        or (public_form(spec) != spec and not os.path.lexists(spec))
    ):
        return None
    return Path(os.path.expanduser(spec))  # noqa: PTH111  (Path's raises on an unknown ~name)


def public_form(text: str) -> str:
    """A source, or any text with URLs in it, without secrets: fit for names, logs and records."""
    if is_web(text) and text.endswith(APART):
        whole = text.removesuffix(APART)
        return withholding(public_form(whole), whole)
    text = text.strip() if scheme_of(text) else _LOGIN_WITHOUT_SCHEME.sub(r"\1", text)
    return "".join(map(_public_url, _BETWEEN_URLS.split(text)))


def _public_url(text: str) -> str:
    url = _URL_START.search(text)
    if not url or url["scheme"].lower() == "file":
        return text
    web, given = url["scheme"].lower() in ("http", "https"), text[url.end() :]
    rest = without_password(given, keep_user=not web)
    address, _, query = (rest.partition("#")[0] if web else rest).partition("?")
    # A mirror's path may hold the whole URL of what it mirrors.
    own, *mirrored = address.split("://")
    address = "://".join([own, *(without_password(each, keep_user=False) for each in mirrored)])
    address, others = split_parameters(address) if web else (address, [])
    # The Hub shows every user the same files.
    if rest != given and (user := user_of(given)) and not re.match(f"{_SITE}/", url[0] + address):
        others.append(f"@={quote(user, errors='backslashreplace')}")
    query = public_query(query, others, path_names_it=not web or _names_an_object(address))
    return text[: url.end()] + (f"{address}?{query}" if query else address)


def kept_apart(specs: Sequence[str]) -> list[str]:
    """The sources of one command. Web URLs that differ only in their secrets become two sources.

    Alone, each would be taken for the other signed again, and would replace it.
    """

    def place(spec: str) -> tuple[str, str]:
        address, _, query = first_part(public_form(spec)).partition("?")
        return posixpath.normpath(unquote(address).lower()), query

    alike = grouped({spec for spec in specs if is_web(spec)}, place).values()
    clashing = {s for group in alike for s in group if len(group) > 1 and has_secret(s)}
    return [apart(spec) if spec in clashing else spec for spec in specs]


def apart(url: str) -> str:
    """Mark a web URL, so that a digest of its secrets becomes part of its location."""
    return url.strip().partition("#")[0] + APART


def has_secret(spec: str) -> bool:
    """Whether anything is missing from its public form."""
    return public_form(spec) != spec.strip()


def check_url(spec: str) -> None:
    """Refuse what cannot be requested as it stands, before a client's error can quote it."""
    shown = public_form(spec)
    if not scheme_of(spec) or re.search(r"\s\w+://", spec):
        raise UsageError(f"{shown} is not one URL, nor a path that exists. Give the URL alone.")
    if any(map(has_unescaped_password, spec.split("://")[1:])):
        raise UsageError(
            f"{shown}: its password is unclear. In a password write / as %2F, ? as %3F and "
            "# as %23, and after the host write @ as %40."
        )
    if is_withheld(spec):
        raise SourceError(
            f"{shown}: part of this URL may be secret, so it was not stored. "
            "Give the whole URL, or put it in the watch list."
        )


def is_download_link(location: str) -> bool:
    """Whether a web URL has neither a query nor a path that says which model it serves."""
    return is_web(location) and "?" not in location and not _names_an_object(location)


def _names_an_object(address: str) -> bool:
    return address.endswith("/") or names_a_file(address)


def names_a_file(path: str) -> bool:
    """Whether a remote path is a file by its ending. Folders have dots too: `Qwen2.5-7B`."""
    return path.lower().endswith((*WEIGHT_SUFFIXES, *_OTHER_SUFFIXES))


def names_a_pack(spec: str) -> bool:
    """Whether a path, or the path of a URL, is that of a file of fingerprints."""
    path = public_form(spec).partition("?")[0] if scheme_of(spec) else spec
    return path.lower().endswith(PACK_SUFFIX)


def first_part(location: str) -> str:
    """Every part of a split GGUF stands for the same model, so they share one location."""
    return _PART.sub(r"-00001-of-\1", location)


def _is_stock(file: str) -> bool:
    """Whether any model might have a file of this name."""
    stem, suffix = posixpath.splitext(file)
    if file == ".metadata" or suffix in (".distcp", ".json"):
        return True
    return suffix in WEIGHT_SUFFIXES and bool(_STOCK_STEM.fullmatch(stem))


def suggest_name(folders: Sequence[str], selected: str | None) -> str:
    """The file's name, or the folder's where the file has a name that every model uses."""
    file = _PART.sub("", selected or "")
    if snapshot := _HUB_SNAPSHOT.fullmatch("/".join(folders)):
        return hub_name(snapshot[1].replace("--", "/") + (snapshot[2] or ""), selected)
    folder = next((part for part in reversed(folders) if part.strip("/\\")), "")
    return (folder if _is_stock(file) else file) or folder or file or "model"


def hub_name(repository: str, selected: str | None) -> str:
    """The Hub id, then the file if the repository may hold other models beside it."""
    file = _PART.sub("", selected or "")
    return f"{repository}/{file}" if file and not _is_stock(file) else repository


_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
# The oldest repositories, such as `gpt2`, are also known without their owner.
_ANY_REPOSITORY = r"(?P<repository>(?:\w[\w.-]*/)?\w[\w.-]*)"
_OTHER_KIND = r"(?P<kind>dataset|space|kernel|bucket)s/"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/?#]+)"
_ID = re.compile(rf"{_ANY_REPOSITORY}(?:@(?P<revision>\S+))?", re.ASCII)
_HF_URL = re.compile(
    rf"(?:models/(?=.+/))?{_ANY_REPOSITORY}(?:@{_REVISION})?(?:/(?P<path>.*))?", re.ASCII
)
_PAGE = rf"{_REPOSITORY}(?:/(?:resolve|blob|tree)/{_REVISION}(?:/(?P<path>[^?#]*))?)?/?([?#].*)?"
_SITE = r"https://(?:www\.)?(?:huggingface|hf)\.co"


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


@dataclass(frozen=True)
class HubAddress:
    repository: str
    revision: str = "main"
    path: str = ""

    def __str__(self) -> str:
        # `hf://gpt2/onnx` would be a repository of the owner gpt2.
        is_plain = self.revision == "main" and ("/" in self.repository or not self.path)
        revision = "" if is_plain else "@" + self.revision.replace("/", "%2F")
        return f"hf://{self.repository}{revision}/{self.path}".rstrip("/")


def parse_hub_address(spec: str) -> HubAddress | None:
    """The Hub model that `spec` names in any of its forms, if it names one."""
    # A file of another kind of repository can be read over HTTP, as from any server.
    other = re.match(rf"(?:(?i:hf)://|{_SITE}/(?!.*/resolve/)){_OTHER_KIND}", spec)
    if other:
        raise UsageError(
            f"{public_form(spec)} is a {other['kind']} on the Hub, and only models are read by "
            "id. Download it, or give the https:// link that downloads one file."
        )
    if scheme_of(spec) == "hf":
        return _from_hf_url(spec)
    return parse_hub_id(spec, bare=True) or _from_page(spec)


def parse_hub_id(spec: str, *, bare: bool = False) -> HubAddress | None:
    """`org/name` or `org/name@revision`. `folder/model.gguf` is a path, and is never sent out.

    Args:
        bare: Take a name without an owner too.
    """
    match = _ID.fullmatch(spec)
    if not match or names_a_file(match["repository"]) or re.match(_OTHER_KIND, spec):
        return None
    if "/" not in match["repository"] and not bare:
        return None
    return HubAddress(match["repository"], match["revision"] or "main")


def _from_hf_url(spec: str) -> HubAddress:
    match = _HF_URL.fullmatch(spec.partition("://")[2])
    if not match or ".." in spec.split("/") or re.search(r"\?.*=", spec):
        raise UsageError(
            f"{public_form(spec)} is not a Hub address. Write hf://org/name[@revision][/path]."
        )
    return _address(match, match["path"] or "")


def _from_page(spec: str) -> HubAddress | None:
    """A model's or a file's address as a browser shows it."""
    if bare := re.fullmatch(rf"{_SITE}/(\w[\w.-]*)/?", spec, re.ASCII):
        return HubAddress(bare[1])
    mirror = rf"{re.escape(hub_endpoint())}(?=/[^/]+/[^/]+/resolve/)"
    match = re.fullmatch(rf"(?:{_SITE}|{mirror})/{_PAGE}", spec, re.ASCII)
    return _address(match, unquote(match["path"] or "")) if match else None


def _address(match: re.Match[str], path: str) -> HubAddress:
    return HubAddress(match["repository"], unquote(match["revision"] or "main"), path.strip("/"))
