"""The first records of a source, which stand in for all of them where something must be settled before a run."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from plait._core.errors import SpecError, show
from plait._encoding.spec.classes import FoundClasses, as_before, classes_held, find_classes, with_classes
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.custom_probe import PROBE_RECORDS, Probe, check_rules, probe_encoding
from plait._encoding.spec.encoders import SAMPLE
from plait._input.reading import Source
from plait._input.reading.files.names import FORMATS
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.listing import ListedFile
from plait._input.reading.reshaping.steps import Reshaping
from plait._input.reading.sections import Access, FileSlice, read_request
from plait._input.reading.slices import records_in
from plait._input.reading.source import ReadRequest

_SLICE_BYTES, _MOST_SLICES = 1 << 18, 16  # whatever `slice_bytes` is, so that it has no say in the spec


class OwnFieldTrial(NamedTuple):
    """What the user's own fields made of some records, on some day, in the process that called `prepare`."""

    records: Sequence[Any]
    today: datetime.date
    probe: Probe

    def require_same(self, compiled: CompiledSpec) -> None:
        if difference := self.probe.difference(probe_encoding(compiled, self.records, self.today)):
            raise SpecError(f"{difference}.")


class Sample:
    """Nothing is read until a spec or a source needs it, and then a few megabytes at most."""

    def __init__(self, compiled: CompiledSpec, sources: Sequence[Source], files: Sequence[ListedFile]) -> None:
        self._compiled, self._files = compiled, files
        self._requests = [read_request(source, compiled.source_columns(), _SLICE_BYTES) for source in sources]

    def check_old_names(self) -> None:
        """Refuse a name in `rename` or `drop` that none of its source's first records has."""
        for number, request in enumerate(self._requests):
            reshaping = Reshaping(request)
            if not reshaping.renaming:
                continue
            pieces = (
                piece for file in self._files_of(number) for piece in Access.of(file, request).pieces(file, request)
            )
            for _ in reshaping.records(records_in(islice(pieces, _MOST_SLICES))):
                if reshaping.name_check.is_done:
                    break
            reshaping.name_check.finish(is_sample=True)

    def with_classes(self) -> CompiledSpec:
        """Give the spec the classes that it found before, or that a file declares. Refuse to look for others."""
        compiled = self._compiled
        found = find_classes(compiled, self._one_chunk(), self._class_lists)
        known = compiled.found_classes.keys() | classes_held(compiled.declaration.fields).keys()
        declared = list(self._class_lists()) if found else []
        for name, (classes, _) in found.items():
            if name not in known and list(classes) not in declared:
                raise SpecError(
                    f"The labels of {name!r} are names, such as {show(list(classes))}, and finding all the classes "
                    "would read all the data. List them in classes=, or leave out streaming=True."
                )
        whole: FoundClasses = {name: own for name, own in found.items() if list(own[0]) in declared}
        classes = {**found, **compiled.found_classes, **as_before(whole, compiled.found_classes)}
        compiled.found_classes.update(classes)
        return with_classes(compiled, classes)

    def try_own_fields(self) -> OwnFieldTrial:
        compiled, today = self._compiled, datetime.date.today()
        records = self._records[:PROBE_RECORDS] if compiled.custom_nodes else []
        records = [record for record in records if isinstance(record, Mapping)]
        if compiled.custom_nodes:
            check_rules(compiled, records, today)
        return OwnFieldTrial(records, today, probe_encoding(compiled, records, today))

    def _one_chunk(self) -> Iterator[Sequence[Any]]:
        yield self._records

    @cached_property
    def _records(self) -> list[Any]:
        def of_source(number: int, request: ReadRequest) -> Iterator[Any]:
            for slice_ in self._slices(number):
                yield from (record for chunk in slice_.parse(request)[0] for record in chunk.records)

        return list(islice(chain.from_iterable(of_source(*each) for each in enumerate(self._requests)), SAMPLE))

    def _slices(self, source: int) -> Iterator[FileSlice]:
        request, files = self._requests[source], self._files_of(source)
        slices = (each for file in files for each in Access.of(file, request).slices(file, request, 0, 1))
        return islice(slices, _MOST_SLICES)

    def _files_of(self, source: int) -> Iterator[RangedFile]:
        return (each.file for each in self._files if each.source == source)

    def _class_lists(self) -> Iterator[list[str]]:
        """Yield the classes that the first Parquet file declares."""
        files = (each.file for each in self._files if FORMATS.get(each.file.suffix) == "parquet")
        if file := next(files, None):
            from plait._input.reading.formats import parquet_sections  # pyarrow takes long to import

            yield from parquet_sections.declared_classes(file)
