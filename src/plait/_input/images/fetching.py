"""Downloading an image from a URL that the user has allowed."""

from __future__ import annotations

import string
from typing import Any
from urllib.parse import quote
from urllib.request import HTTPRedirectHandler, build_opener

from plait._core.errors import Fault, RecordError
from plait._input.file_access import FileAccess
from plait._input.limits import MAX_RECORD_BYTES, too_large
from plait._input.reading.files.remote import display_name, is_http, with_retries

_TIMEOUT = 60  # seconds


def fetch(url: str, access: FileAccess) -> bytes:
    name = display_name(url)
    if fault := _refusal(url, access):
        raise fault
    opener = build_opener(_AllowedRedirects(access))
    address = quote(url, safe=string.punctuation, errors="replace")  # as a browser treats spaces and other scripts

    def download() -> bytes | Fault:
        try:
            with opener.open(address, timeout=_TIMEOUT) as response:
                data = response.read(MAX_RECORD_BYTES + 1)
                if len(data) > MAX_RECORD_BYTES:
                    return too_large()
                if response.length:  # what it has promised and not sent
                    raise ConnectionError
                return data
        except Fault as fault:  # which is not worth another try
            return fault

    try:
        result = with_retries(name, download)
    except RecordError as error:
        raise Fault("download failed", None, f"{name}: {error.problem}", error.cure) from None
    if isinstance(result, Fault):
        raise result
    return result


def _refusal(url: str, access: FileAccess) -> Fault | None:
    name = display_name(url)
    if not is_http(url):
        problem = f"{name} is a URL, and plait fetches images only over HTTP"
        return Fault("URL not allowed", None, problem, "Download the images, and give their paths")
    if access.may_fetch(url):
        return None
    site = "/".join(name.split("/")[:3])
    cure = f"If you trust the records, pass plait.Source(path, may_read=[{site!r}])"
    return Fault("URL not allowed", None, f"{name} is a URL, which a record may not make plait fetch", cure)


class _AllowedRedirects(HTTPRedirectHandler):
    def __init__(self, access: FileAccess) -> None:
        self._access = access

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        if fault := _refusal(newurl, self._access):
            fp.close()
            raise fault
        return super().redirect_request(req, fp, code, msg, headers, newurl)
