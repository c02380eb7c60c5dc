"""`rename` and `drop`, after which a record has the columns that the spec sees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from plait._core.errors import Error, SourceFault, show, suggest
from plait._core.hashing import fingerprint
from plait._input.reading.formats.arrow import has_added_names
from plait._input.reading.slices import Chunk, Piece, RecordOrFault
from plait._input.reading.source import Source
from plait._input.records import lookup
from plait._input.unread import is_filled

_MOST_COLUMNS = 1000  # remembered for a suggestion; some files give every record columns of its own


@dataclass(frozen=True)
class Renaming:
    """A source's `rename` and `drop`. They act all at once, so two columns can swap their names."""

    rename: Mapping[str, str]
    drop: tuple[str, ...]

    @classmethod
    def of(cls, source: Source) -> Renaming | None:
        if not source.rename and not source.drop:
            return None
        return cls(dict(sorted((source.rename or {}).items())), tuple(sorted(source.drop or ())))

    def digest(self, before: str) -> str:
        return fingerprint(before, self.rename, self.drop)

    def piece(self, piece: Piece) -> Piece:
        """Return a piece whose records are renamed when it is read."""
        return piece._replace(read=partial(self._chunks, piece.read), digest=self.digest(piece.digest))

    def record(self, record: RecordOrFault) -> RecordOrFault:
        """Return the renamed record, or a Fault if a new name is taken."""
        if not isinstance(record, dict):
            return record
        leaving = set(self.drop)
        arriving = {}
        for new, path in self.rename.items():
            leaving.add(path if path in record else path.partition(".")[0])
            if _has(record, path):
                arriving[new] = lookup(record, path)
            if has_added_names(record, path) and f"{new}_name" not in self.rename:
                arriving[f"{new}_name"] = record[f"{path}_name"]
        leaving.update([f"{column}_name" for column in leaving if has_added_names(record, column)])
        renamed = {column: value for column, value in record.items() if column not in leaving}
        for new, value in arriving.items():
            if not is_filled(renamed.get(new)):
                renamed[new] = value
            elif is_filled(value):
                return _clash(new)
        return renamed

    def _chunks(self, read: Callable[[], Iterable[Chunk]]) -> Iterator[Chunk]:
        for chunk in read():
            yield replace(chunk, records=list(map(self.record, chunk.records)))


class NameCheck:
    """A check that each old name occurs in some record. A misspelt name would otherwise do nothing, silently."""

    def __init__(self, renaming: Renaming) -> None:
        self._unseen = dict.fromkeys(renaming.rename.values(), "rename") | dict.fromkeys(renaming.drop, "drop")
        self._columns: dict[str, None] = {}

    @property
    def is_done(self) -> bool:
        return not self._unseen

    def see(self, record: object) -> None:
        if self._unseen and isinstance(record, dict):
            self._unseen = {
                name: option
                for name, option in self._unseen.items()
                if not (_has(record, name) if option == "rename" else name in record)
            }
            if len(self._columns) < _MOST_COLUMNS:
                self._columns |= dict.fromkeys(record)

    def finish(self, *, is_sample: bool = False) -> None:
        """Refuse a name that no record had. A source without a single column gets another error later."""
        if self._unseen and self._columns:
            name, option = next(iter(self._unseen.items()))
            form = "It takes {new name: old path}" if option == "rename" else "It takes whole columns"
            cure = f"{form}. {suggest(name, self._columns)}"
            if is_sample:
                raise Error(
                    f"{option}= names {show(name)}, which none of the first records has. {cure}. "
                    "If only later records have it, do this in map=."
                )
            raise Error(f"{option}= names {show(name)}, which no record has. {cure}.")


def _has(record: Mapping[str, Any], path: str) -> bool:
    return path in record or lookup(record, path) is not None


def _clash(new: str) -> SourceFault:
    problem = "rename= gives this name to another column, but the record has a column of this name already"
    cure = f"Give this one another name too, or leave it out with drop=[{show(new)}]"
    return SourceFault("name taken", new, problem, cure)
