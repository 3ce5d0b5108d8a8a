"""Reads shapes from a CSV or JSON file, as editors and spreadsheets save it."""

from __future__ import annotations

import codecs
import csv
import io
import json
import json.decoder
import json.scanner
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .problems import CommandError, Shape
from .sizes import looks_like_product, parse_product, parse_size, quoted, tidy

MAX_FILE_BYTES = 1 << 20
_NAME_COLUMNS = ("name", "label", "layer")
_DELIMITERS = ",;\t| "
# "#1" may be a name and "#REF!" is a spreadsheet's error, so a comment has a space after its mark.
_COMMENT = re.compile(r"#+( |$)")
_FENCE = re.compile(r"^ *```.*", re.MULTILINE)
_RULE = re.compile(r"[-:]+")
_JSON_START = re.compile(r"""\s*(\{|\[\s*([\[\]{"\d]|$))""")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)


class _LineError(Exception):
    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


def read_shapes(path: Path) -> list[Shape]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        text = re.sub(r"\r+\n|\r", "\n", _decode(data)).lstrip("\ufeff").rstrip("\x1a")
        text = _FENCE.sub("", text)
        is_json = _JSON_START.match(text) or path.suffix.lower() == ".json"
        found = list(_read_json(text) if is_json else _read_table(text))
    except (_LineError, ValueError, csv.Error) as error:
        raise CommandError(f"{path}: {error}") from None
    if not found:
        raise CommandError(f"{path}: it holds no shapes")
    return [Shape(m, n, k, path.stem, name) for (m, n, k), name in found]


def _decode(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"a file of shapes may have at most {MAX_FILE_BYTES >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is a workbook or an archive; save the sheet as CSV")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if data.count(0) > len(data) // 4:
        return data.decode("utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _from_fields(fields: list[tuple[str, str]], thousands: str) -> tuple[list[int], str]:
    """The sizes and the name in one record of (column, text) pairs."""

    def field(column: str) -> str | None:
        texts = [text for key, text in fields if tidy(key).lower() == column]
        if len(texts) > 1:
            raise ValueError(f"{column!r} is given {len(texts)} times")
        return texts[0] if texts else None

    name = next(filter(None, map(field, _NAME_COLUMNS)), "")
    product, texts = field("shape"), [field(axis) for axis in "mnk"]
    if product is not None and not any(texts):
        return parse_product(product), tidy(name)
    sizes = []
    for axis, text in zip("MNK", texts, strict=True):
        if text is None:
            raise ValueError(f"{axis} is missing")
        sizes.append(parse_size(text, axis, thousands))
    if product and looks_like_product(product) and parse_product(product) != sizes:
        raise ValueError(f"the shape {quoted(product)} disagrees with M, N and K")
    return sizes, tidy(name)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for row in reader:
        yield line, [tidy(cell) for cell in row]
        line = reader.line_num + 1


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, comments, or the rule under a Markdown table's header."""
    for line, cells in _rows(text, delimiter):
        if not any(cells) or (delimiter == "|" and _RULE.fullmatch("".join(cells))):
            continue
        # "#" also heads a column of row numbers.
        if not _COMMENT.match(cells[0]) or _is_header(cells):
            yield line, cells


def _check_quotes(text: str, delimiter: str) -> None:
    """A quote that is left open takes all later rows into its cell, and so a row added here."""
    *_, (line, cells) = _rows(text + "\nend", delimiter)
    if cells != ["end"]:
        raise _LineError(line, 'a quote (") is never closed')


def _is_header(cells: list[str]) -> bool:
    columns = {cell.lower() for cell in cells}
    return columns >= {"m", "n", "k"} or "shape" in columns


def _is_data(cells: list[str]) -> bool:
    numbers = sum(re.fullmatch(r"[\d.,]+", cell) is not None for cell in cells)
    return numbers >= 3 or any(map(looks_like_product, cells))


def _is_title(cells: list[str]) -> bool:
    return sum(map(bool, cells)) == 1 and not re.search(r"^\W*\d|\d[ ,;x]+\d+[ ,;x]+\d", cells[0])


def _read_table(text: str) -> Iterator[tuple[list[int], str]]:
    hint = re.match(r'"?sep=(.)"?[,;]*\n', text, re.IGNORECASE)
    if hint:
        text = text[hint.end() - 1 :]
    tables = {mark: list(_records(text, mark)) for mark in (hint[1] if hint else _DELIMITERS)}
    for mark, rows in tables.items():
        for index, (_, cells) in enumerate(rows):
            # Split at spaces, a title such as "One shape a row" would pass for a header.
            if _is_header(cells) and (mark != " " or "shape" not in map(str.lower, cells)):
                _check_quotes(text, mark)
                for line, above in rows[:index]:
                    if _is_data(above):
                        raise _LineError(line, "a row of sizes comes before the header")
                return _read_under_header(cells, rows[index + 1 :], "." if mark == ";" else ",")
    mark = max(tables, key=lambda mark: sum(len(cells) == 3 for _, cells in tables[mark]))
    _check_quotes(text, mark)
    return _read_bare(tables[mark])


def _read_under_header(
    header: list[str], rows: list[tuple[int, list[str]]], thousands: str
) -> Iterator[tuple[list[int], str]]:
    for line, cells in rows:
        if cells == header:
            continue
        names = [
            cell for key, cell in zip(header, cells, strict=False) if key.lower() in _NAME_COLUMNS
        ]
        if total := next(filter(_TOTAL.fullmatch, [cells[0], *names]), None):
            raise _LineError(line, f"{quoted(total)} marks a sum; delete the row or rename it")
        if any(cells[len(header) :]):
            raise _LineError(line, f"it has {len(cells)} cells, but the header has {len(header)}")
        try:
            yield _from_fields(list(zip(header, cells, strict=False)), thousands)
        except ValueError as error:
            raise _LineError(line, error) from None


def _read_bare(rows: list[tuple[int, list[str]]]) -> Iterator[tuple[list[int], str]]:
    """Without a header, a row is MxNxK or three sizes in that order."""
    # Titles have no sizes in them. Every row after the first that has one must be a shape.
    first = next((index for index, (_, cells) in enumerate(rows) if not _is_title(cells)), 0)
    for line, cells in rows[first:]:
        while not cells[-1]:
            cells.pop()
        try:
            if len(cells) == 3 and any(re.match(r"[-+]?\d", cell) for cell in cells):
                yield _from_fields(list(zip("mnk", cells, strict=True)), "")
            elif len(cells) == 1 and looks_like_product(cells[0]):
                yield parse_product(cells[0]), ""
            else:
                raise ValueError("expected a header that names M, N and K, or those three sizes")
        except ValueError as error:
            raise _LineError(line, error) from None


class _Object(list[tuple[str, Any]]):
    """A JSON object's pairs, so that a repeated key is seen."""


class _Array(list[tuple[int, Any]]):
    """A JSON array's items, each with its offset in the text."""


def _json_decoder() -> json.JSONDecoder:
    """Keeps numbers as written, and the place of each item. Only the Python scanner has hooks."""

    def parse_array(start: tuple[str, int], scan: Callable[[str, int], Any]) -> tuple[_Array, int]:
        def scan_item(text: str, offset: int) -> tuple[tuple[int, Any], int]:
            item, end = scan(text, offset)
            return (offset, item), end

        items, end = json.decoder.JSONArray(start, scan_item)  # type: ignore[attr-defined]
        return _Array(items), end

    decoder: Any = json.JSONDecoder(object_pairs_hook=_Object, parse_int=str, parse_float=str)
    decoder.parse_array = parse_array
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder  # type: ignore[no-any-return]


def _json_mistake(error: json.JSONDecodeError) -> str:
    """The parser says only what it expected, which names none of the usual mistakes."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and rest.startswith(("]", "}")):
        return f"delete the comma before {rest[0]!r}"
    if rest.startswith(("//", "/*", "#")):
        return "comments are not allowed"
    if rest.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}")):
        return "text needs plain double quotes"
    return error.msg if rest else "the file ends too soon"


def _json_items(text: str) -> list[tuple[int, Any]]:
    """The items of a list, of an object's "shapes" list, or of one value to a line."""
    decoder, space = _json_decoder(), re.compile(r"\s*")
    values, offset = [], 0
    while (gap := space.match(text, offset)) and gap.end() < len(text):
        try:
            value, offset = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise _LineError(error.lineno, f"not valid JSON: {_json_mistake(error)}") from None
        except RecursionError:
            raise ValueError("its JSON is nested too deeply") from None
        values.append((gap.end(), value))
    if len(values) != 1:
        return values
    top = values[0][1]
    if isinstance(top, _Object):
        lists = [value for key, value in top if tidy(key).lower() == "shapes"]
        if len(lists) > 1:
            raise ValueError(f"'shapes' is given {len(lists)} times")
        top = lists[0] if lists else top
    if not isinstance(top, _Array):
        return values
    is_one_shape = len(top) == 3 and all(str(item).isdigit() for _, item in top)
    return [(values[0][0], top)] if is_one_shape else top


def _read_json(text: str) -> Iterator[tuple[list[int], str]]:
    def as_text(value: object) -> str:
        if isinstance(value, _Array):
            return "x".join(as_text(item) for _, item in value)
        if isinstance(value, _Object):
            return "{...}"
        return value if isinstance(value, str) else "" if value is None else json.dumps(value)

    for offset, item in _json_items(text):
        try:
            if isinstance(item, _Object):
                yield _from_fields([(key, as_text(value)) for key, value in item], ",")
            else:
                yield parse_product(as_text(item)), ""
        except ValueError as error:
            raise _LineError(text.count("\n", 0, offset) + 1, error) from None
