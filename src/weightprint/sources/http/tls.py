"""Which certificates are trusted."""

import os
import ssl
from functools import cache

import certifi
import httpx2

from weightprint.errors import UsageError


@cache  # Loading the certificates costs more than a small shard's whole read.
def tls_context() -> ssl.SSLContext:
    """Those that the environment names, or else the system's and certifi's.

    The Hub's client trusts the system's, where a company's CA lives. A slim image has none.
    """
    try:
        context = httpx2.create_ssl_context()
    except OSError as error:
        raise UsageError(f"Cannot load the certificates (see SSL_CERT_FILE): {error}") from None
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        context.load_verify_locations(certifi.where())
    return context
