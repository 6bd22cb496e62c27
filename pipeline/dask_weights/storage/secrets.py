"""Keeps credentials out of whatever is shown: errors, labels, logs and pages."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"

# In `hf://name@revision` and `abfs://container@account`, what precedes the `@` is no user.
_USER = re.compile(r"(?i)(?<=://)(?:(?<!hf://)(?<!az://)(?<!abfs://)(?<!abfss://)|(?=[^/\s@]*:))[^/\s]*@")
_QUERY = re.compile(r"""(https?://[^\s?]*)\?[^\s'"<>]*[^\s'"<>.,:;)]""", re.IGNORECASE)
_PARAMETER = re.compile(r"""(?i)([?&][\w-]*(?:signature|sig|token|credential|keyid|secret)=)[^\s&'"<>]+""")
_TOKEN = re.compile(r"(?<=Bearer )[\w.~+/=-]{8,}|\bhf_[A-Za-z0-9]{30,}|(?<=Credential=)[^\s,&'\"]+")
_SECRET_NAME = re.compile(r"(?i)key|secret|token|passw|auth|credential|cookie|signature|^sig$|connection_str")
_CONNECTION_SECRET = re.compile(r"(?i)(?:AccountKey|SharedAccessSignature)=([^;]+)")

# Hiding a value as short as "test" would garble every path that holds those letters.
_SHORTEST = 6
_MOST = 1024
_known: dict[str, None] = {}
_lock = threading.Lock()


def redact(text: str) -> str:
    """`text` without the user and query parts of URLs, tokens, or any credential seen in this process."""
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    text = _TOKEN.sub(HIDDEN, _PARAMETER.sub(rf"\1{HIDDEN}", text))
    with _lock:
        known = sorted(_known, key=len, reverse=True)
    for secret in known:
        text = text.replace(secret, HIDDEN)
    return text


def label_of(url: str) -> str:
    """A URL that is safe to show. Only its form decides, so that every node gives the same label."""
    return "::".join(
        re.split(r"[?#]", part)[0] if part.lower().startswith("http") else part
        for part in _USER.sub("", url).split("::")
    )


def remember(secret: str | None) -> None:
    """Hide this value wherever it turns up, as when a server or a library echoes it."""
    secret = (secret or "").strip()  # one read from a file is quoted with its newline escaped
    if len(secret) >= _SHORTEST:
        with _lock:
            _known.pop(secret, None)
            _known[secret] = None
            if len(_known) > _MOST:
                del _known[next(iter(_known))]


def remember_all(url: str, options: Mapping[str, Any]) -> None:
    """Remember the credentials in a URL and in its fsspec options."""
    for user in _USER.findall(url):
        name, _, password = user[:-1].partition(":")
        remember(password or name)
        remember(unquote(password or name))
    _walk(dict(pair.partition("=")[::2] for pair in url.partition("?")[2].split("&")), False)
    _walk(options, False)


def _walk(value: Any, secret: bool) -> None:
    if isinstance(value, Mapping):
        for name, item in value.items():
            _walk(item, secret or (bool(_SECRET_NAME.search(str(name))) and "://" not in str(name)))
    elif isinstance(value, list | tuple):
        for item in value:
            _walk(item, secret)
    elif secret and isinstance(value, str):
        remember(value)
        remember(value.rpartition(" ")[2])  # "Bearer x"
        for part in _CONNECTION_SECRET.findall(value):
            remember(part)
