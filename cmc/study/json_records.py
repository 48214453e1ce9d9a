"""The records of a JSON file: one after another, in an array, keyed by id, or nested inside other objects."""

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cmc.errors import InputError
from cmc.study.rows import Integer, Layout, Row, RowSource, format_names, key, only_part

# Objects become tuples of pairs, so that a repeated key is noticed.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=Integer)
_TOKEN = re.compile(r"[^\s,]|\Z")
_COLON = re.compile(r"\s*:\s*")
_PROBED = 20  # items of a list in which records are looked for, before it is taken to hold none


def read_json(name: str, data: bytes, layout: Layout) -> RowSource:
    file = _File(name, data.decode("utf-8-sig"), layout)
    try:
        starts = file.records()
    except RecursionError as error:
        raise InputError(f"{name}: broken JSON, nested too deeply. Save it as a flat list of records.") from error
    return RowSource(len(starts), lambda indices: file.rows([starts[index] for index in indices]))


@dataclass(frozen=True)
class _ScannedObject:
    names: list[str]
    child_starts: list[int]  # offsets of the values that are objects
    record_starts: Sequence[int]  # offsets of the records that it wraps; empty if it is a record itself
    end: int


class _File:
    """Values are decoded one at a time and dropped. That gives each record its line, and keeps memory small."""

    def __init__(self, name: str, text: str, layout: Layout) -> None:
        self.name, self.text, self.layout = name, text, layout
        self.newline = "\n" if "\n" in text else "\r"
        inherited_names = layout.roles[layout.inherited_role] if layout.inherited_role else ()
        self.inherited_keys = {key(name.partition(".")[0]) for name in inherited_names}
        # By record offset: (name, value offset) of the fields that it inherits, and its key in an object keyed by id.
        self.inherited_fields: dict[int, list[tuple[str, int]]] = {}
        self.record_ids: dict[int, str] = {}

    def records(self) -> Sequence[int]:
        """Where each record starts."""
        first = self._next(0)
        if self.text.startswith("[", first):
            starts, end = self._values(first + 1, "]")
            if (extra := self._next(end)) < len(self.text):
                raise self._broken(extra, "text after the array")
            return self._unwrap_passages(starts)
        if self.text.startswith("{", first):
            try:
                scanned = self._object(first, self.layout.records)
            except InputError:
                self._decode(first)  # if it is broken, the decoder says best where
                raise
            if self._next(scanned.end) == len(self.text):  # the only object, so perhaps a wrapper
                if scanned.record_starts:
                    return scanned.record_starts
                if self.layout.records:
                    raise InputError(
                        f"{self.name}: no records with the columns {self._example} under {self.layout.records!r}. "
                        f"Check --column, and give records= one of {format_names(scanned.names)}."
                    )
                if len(self.layout.missing(scanned.names)) == len(self.layout.wanted):
                    # Return the likeliest record, so that the refusal lists its fields and not the wrapper's.
                    if len(scanned.child_starts) == len(scanned.names) > 1:
                        return scanned.child_starts
                    if listed := re.compile(r"\[\s*\{").search(self.text, first):
                        return [listed.end() - 1]
        return self._unwrap_passages(self._values(first, "")[0])

    def rows(self, starts: Sequence[int]) -> Iterator[Row]:
        line, counted = 1, 0
        for start in starts:
            line, counted = line + self.text.count(self.newline, counted, start), start
            source, record = f"{self.name}, line {line}", self._decode(start)[0]
            if type(record) is str and self.layout.accepts_line_list:
                record = ((self.layout.wanted[0][0], record),)
            if not isinstance(record, tuple):
                raise InputError(f"{source}: not a JSON object. Write each record as {self._example}.")
            row = Row(source, record)
            outer_fields = [(name, self._decode(offset)[0]) for name, offset in self.inherited_fields.get(start, ())]
            if start in self.record_ids:
                outer_fields.append(("id", self.record_ids[start]))
            if outer_fields:
                row = Row(source, [*record, *(field for field in outer_fields if not row.values(field[0]))])
            yield row

    @property
    def _example(self) -> str:
        return json.dumps({column[0]: "..." for column in self.layout.wanted})

    def _next(self, position: int) -> int:
        found = _TOKEN.search(self.text, position)
        return found.start() if found else len(self.text)

    def _decode(self, start: int) -> tuple[object, int]:
        try:
            return _DECODER.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            raise self._broken(start, str(error)) from error

    def _broken(self, position: int, cause: str) -> InputError:
        line = self.text.count(self.newline, 0, position) + 1
        return InputError(f"{self.name}, line {line}: broken JSON ({cause}). Mend the record that starts here.")

    def _values(self, position: int, close: str) -> tuple[Sequence[int], int]:
        """Where each value starts up to `close`, which is "" for the end of the file, and where that ends."""
        starts = array("L")
        while self.text[(start := self._next(position)) : start + 1] != close:
            if start == len(self.text):
                raise self._broken(position, f"no closing {close!r}")
            starts.append(start)
            position = self._decode(start)[1]
        return starts, start + 1

    def _search(self, start: int) -> tuple[Sequence[int], int]:
        """The records anywhere inside this value, and where it ends."""
        if self.text.startswith("{", start):
            scanned = self._object(start)
            return scanned.record_starts, scanned.end
        if not self.text.startswith("[", start):
            return (), self._decode(start)[1]
        items, end = self._values(start + 1, "]")
        return self._find_records(items), end

    def _find_records(self, items: Sequence[int]) -> Sequence[int]:
        """Return the offsets `items` if they are those of records, and otherwise those of the records inside them."""
        nested = array("L")
        for number, item in enumerate(items):
            if number == _PROBED and not nested:
                break
            if self.text.startswith("{", item):
                scanned = self._object(item)
                if self._is_record(scanned.names):
                    return items
                nested.extend(scanned.record_starts)  # SQuAD's are in data[].paragraphs[].qas
        return nested

    def _unwrap_passages(self, items: Sequence[int]) -> Sequence[int]:
        """Return the offsets of the records inside `items` if those are passages with questions, else `items`."""
        if not self.inherited_keys:
            return items
        nested = self._find_records(items)
        return nested if nested and nested[0] in self.inherited_fields else items

    def _is_record(self, names: Sequence[str]) -> bool:
        return not self.layout.missing([*names, *self.inherited_keys])

    def _object(self, start: int, chosen: str | None = None) -> _ScannedObject:
        """Scan the object at offset `start`. `chosen` is the key under which the user says that the records are."""
        names = []
        holders: dict[str, Sequence[int]] = {}
        children: dict[int, str] = {}  # the key of each value that is an object, by offset
        inheritable = []
        is_keyed_by_id = False
        position = start + 1
        while not self.text.startswith("}", position := self._next(position)):
            name, position = self._decode(position)
            if type(name) is not str or not (colon := _COLON.match(self.text, position)):
                raise self._broken(position, "expected a key and a colon")
            names.append(name)
            value_start = colon.end()
            if key(name) in self.inherited_keys:
                inheritable.append((name, value_start))
            inside: Sequence[int] = ()
            if not self.text.startswith("{", value_start):
                inside, position = self._search(value_start)
            elif len(children) >= _PROBED and not holders and chosen is None:
                children[value_start] = name
                position = self._decode(value_start)[1]
            else:
                children[value_start] = name
                child = self._object(value_start)
                is_keyed_by_id |= self._is_record(child.names)
                inside = child.record_starts
                position = child.end
            if inside and (chosen is None or key(name) == key(chosen)):
                holders[name] = inside

        is_wrapper = not self._is_record(names)
        record_starts: Sequence[int] = ()
        if holders and (chosen or is_wrapper):
            record_starts = holders[only_part(self.name, list(holders))]
        elif is_keyed_by_id and is_wrapper and not chosen:
            record_starts = list(children)
            self.record_ids.update(children)
        if inheritable:
            for record_start in record_starts:
                self.inherited_fields.setdefault(record_start, inheritable)
        return _ScannedObject(names, list(children), record_starts, position + 1)
