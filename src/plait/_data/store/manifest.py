"""The manifest: the one small file that says what a store holds. A store exists once its manifest does."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from plait._core.errors import StoreError, show
from plait._core.hashing import fingerprint
from plait._data.store.files import Checksum

FORMAT, VERSION = "plait store", 1
SAVED_VERSION = 2  # of a store that `Dataset.save` wrote: an earlier release would open it without its values
REVISION = 3
"""The revision of the rules by which records are encoded. A mended rule raises it.

It is part of a store's key, so `prepare` then builds afresh, and leaves the earlier store alone.
"""
MANIFEST = "manifest.json"
SNAPSHOT = re.compile(r"data-[0-9a-f]{32}")
_LEADS_OUTSIDE = re.compile(r"\.\.|^[/\\]|:")


class Damaged(StoreError):
    """A store that `prepare` mends by building it again."""


def damaged(folder: Path | str, problem: str) -> Damaged:
    return Damaged(f"The store in {folder} is damaged: {problem}. Copy it again, or delete it and prepare it again.")


@dataclass(frozen=True)
class Manifest:
    key: str
    about: dict[str, Any]  # the layer above keeps its counts and fingerprints here
    columns: dict[str, str]  # the file of each array
    files: dict[str, Checksum]  # by path within the snapshot
    version: int = VERSION
    forms: dict[str, str] = field(default_factory=dict)  # each array's type and shape, which earlier stores lack

    @property
    def snapshot(self) -> str:
        """The subfolder that holds this build's files. A rebuild gets another, so it never disturbs a reader."""
        return f"data-{self.key}"

    @property
    def revision(self) -> int:
        """The revision of the rules by which the arrays were made. The first stores name none."""
        return self.about.get("revision", 1)

    def encode(self) -> bytes:
        content = {"format": FORMAT, "version": self.version, **asdict(self)}
        return json.dumps({**content, "checksum": fingerprint(content)}, indent=1).encode() + b"\n"


def read_manifest(folder: Path) -> Manifest | None:
    """Return the folder's manifest, or None if it has none of plait's."""
    try:
        manifest = parse_manifest((folder / MANIFEST).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if manifest is None and any(SNAPSHOT.fullmatch(entry.name) for entry in folder.iterdir()):
        raise damaged(folder, f"{MANIFEST} cannot be read")
    return manifest


def parse_manifest(data: bytes, folder: Path | str) -> Manifest | None:
    """Return the manifest that these bytes hold, or None if they hold none of plait's. Errors name the `folder`."""
    try:
        content = json.loads(data)
    except ValueError:
        return None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return None
    version: Any = content.get("version")
    if isinstance(version, int) and version > SAVED_VERSION:
        raise StoreError(
            f"The store in {folder} has format version {show(version)}, and this plait reads up to version "
            f"{SAVED_VERSION}. Upgrade plait, or prepare the data again in another folder."
        )
    if content.pop("checksum", None) != fingerprint(content):
        raise damaged(folder, f"{MANIFEST} was changed")
    files = {name: Checksum(*checksum) for name, checksum in content["files"].items()}
    manifest = Manifest(content["key"], content["about"], content["columns"], files, version, content.get("forms", {}))
    if not SNAPSHOT.fullmatch(manifest.snapshot) or any(map(_LEADS_OUTSIDE.search, files)):
        raise damaged(folder, f"{MANIFEST} names a file outside the store")
    return manifest
