"""Finding the `.idx` that Megatron writes beside a `.bin` of token ids."""

from __future__ import annotations

import re

from plait._input.reading.files.locations import Location
from plait._input.reading.files.remote import is_http, with_retries
from plait._input.reading.source import ReadRequest


def index_of(location: Location, request: ReadRequest) -> Location | None:
    """Return the file's index if it has one. A server's failure is an error, and not a sign that it has none."""
    if not (request.by_spec.vocabulary and location.name.endswith(".bin")):
        return None
    ending = r"\.bin(?=\?|$)" if is_http(location.path) else r"\.bin$"  # the query may hold the credentials for both
    name, path = location.name.removesuffix("bin") + "idx", re.sub(ending, ".idx", location.path, count=1)
    index = Location(name, path, location.system)
    if not is_http(path):
        return index if index.kind() == "file" else None

    def exists() -> bool:
        try:
            index.system.open(path, "rb", block_size=0, size=1).close()  # a size spares a request
        except FileNotFoundError:
            return False
        return True

    return index if with_retries(name, exists) else None
