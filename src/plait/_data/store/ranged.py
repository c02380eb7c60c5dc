"""A store on any file system, whose files are read a range at a time. Nothing is mapped, or held open in between."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from plait._core.errors import RecordError, StoreError
from plait._data.store.manifest import MANIFEST, Damaged, Manifest, damaged, parse_manifest, read_manifest
from plait._data.store.pages import first_pages
from plait._data.store.store import replaced, why_no_store
from plait._input.reading.files.locations import Location
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.files.remote import NoSuchFile, is_http, with_retries

_MISSING = (NoSuchFile, FileNotFoundError, NotADirectoryError)


class RangedStore:
    """One snapshot of the store in `folder`, which may be the snapshot's own.

    Attributes:
        forms: The type and shape of each array, as far as the manifest has them or its header was read.
    """

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder, self.manifest, self.forms = folder, manifest, dict(manifest.forms)
        self.snapshot = snapshot_of(folder, manifest.snapshot)

    @classmethod
    def open(cls, folder: Location) -> RangedStore:
        """Read the manifest, and nothing else."""
        if manifest := _manifest_in(folder):
            return cls(folder, manifest)
        if folder.system:
            why = f"it has no {MANIFEST} of plait's. Give the address of a folder that prepare wrote"
        else:
            read_manifest(Path(folder.path))  # it tells a damaged manifest from another program's
            why = why_no_store(Path(folder.path))
            if any(Path(folder.path).glob(f"*/{MANIFEST}")):
                why = f"it has no {MANIFEST} of plait's. For the stores inside it, give {folder.name}/*"
        raise StoreError(f"There is no store in {folder.name}: {why}.")

    @classmethod
    def reopen(cls, folder: Location, snapshot: str) -> RangedStore:
        """Open this snapshot, even if a newer one has replaced it, and never any other."""
        for place in (folder, snapshot_of(folder, snapshot)):
            if (manifest := _manifest_in(place)) and manifest.snapshot == snapshot:
                return cls(folder, manifest)
        raise replaced(folder.name)

    @cached_property
    def first_pages(self) -> dict[str, int]:
        return first_pages(self.manifest.files)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Return these bytes of a file, or those up to its end, unchecked."""
        place, size = _inside(self.snapshot, name), self.manifest.files[name].size
        file = RangedFile(place.name, place.path, place.system, size=size)
        try:
            return file.read_range(start, stop)
        except _MISSING:
            current = _manifest_in(self.folder)
            is_current = current and current.key == self.manifest.key
            raise (self.damaged(name, "is missing") if is_current else replaced(self.folder.name)) from None
        except (RecordError, OSError) as error:
            if error.args == file.changed().args:
                raise self.damaged(name, f"does not have its {size:,} bytes") from None
            raise _unreadable(self.folder, f"{self.manifest.snapshot}/{name}", error) from None

    def damaged(self, name: str, problem: str) -> Damaged:
        return damaged(self.folder.name, f"{self.manifest.snapshot}/{name} {problem}")


def snapshot_of(folder: Location, snapshot: str) -> Location:
    return folder if folder.base == snapshot else _inside(folder, snapshot)


def _inside(folder: Location, name: str) -> Location:
    """Return a file in a folder. A web address keeps its query, which may hold a token for the whole folder."""
    if not is_http(folder.path):
        return folder.child(name)
    path, mark, query = folder.path.partition("?")
    file = folder._replace(path=path).child(name)
    return file._replace(path=file.path + mark + query)


def _manifest_in(folder: Location) -> Manifest | None:
    place = _inside(folder, MANIFEST)
    try:
        if place.system:
            data = with_retries(place.name, lambda: place.system.cat_file(place.path))
        else:
            with open(place.path, "rb", buffering=0) as file:  # noqa: PTH123
                data = file.read()
    except _MISSING:
        return None
    except (RecordError, OSError) as error:
        raise _unreadable(folder, MANIFEST, error) from None
    return parse_manifest(data, folder.name)


def _unreadable(folder: Location, name: str, error: RecordError | OSError) -> StoreError:
    if isinstance(error, RecordError):
        problem, cure = error.problem, error.cure
    else:
        problem, cure = str(error.strerror).lower(), "Check the disk, and who may read the file"
    return StoreError(f"Cannot read {name} of the store in {folder.name}: {problem}. {cure}.")
