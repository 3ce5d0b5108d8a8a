"""Reads shapes from a CSV or JSON file, as editors, spreadsheets and tritonbench save it."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .output import CommandError
from .problems import Shape
from .sizes import looks_like_product, names_for, parse_product, parse_size, quoted, tidy

MAX_FILE_BYTES = 1 << 20
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NAME_COLUMNS = ("name", "label", "layer")
_DELIMITERS = ",;\t| "
# "#1" may be a name and "#REF!" is a spreadsheet's error, so a comment has a space after its mark.
_COMMENT = re.compile(r"#+( |$)")
_FENCE = re.compile(r"^ *```.*", re.MULTILINE)
_RULE = re.compile(r"[-:]+")
_JSON_START = re.compile(r"""\s*(\{|\[\s*([\[\]{"\d]|$))""")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
_BETWEEN = r"[\s,;|]*[x\N{MULTIPLICATION SIGN}*\s,;|][\s,;|]*"
_THREE_SIZES = re.compile(rf"\d{_BETWEEN}\d+{_BETWEEN}\d", re.IGNORECASE)
# M, N or K as a word of its own, or all three as in MxKxN.
_AXES = re.compile(r"(?<![a-z\d])[mnk](?:x?[mnk]x?[mnk])?(?![a-z\d])", re.IGNORECASE)
# Such as "tokens x in x out", whose order nothing tells.
_OTHER_HEADING = re.compile(
    r"\W*[a-z_]+( ?[,;\N{MULTIPLICATION SIGN}] ?[a-z_]+| x [a-z_]+){2}\W*|\W*[a-z]x[a-z]x[a-z]\W*",
    re.IGNORECASE,
)

# Sizes in the order M, N, K, after any G, and a name.
Record = tuple[list[int], str]
Rows = list[tuple[int, list[str]]]


def read_shapes(path: Path) -> list[Shape]:
    import chardet

    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise ValueError("it is a workbook; save the sheet as CSV")
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"a file of shapes may have at most {MAX_FILE_BYTES >> 20} MiB")
        encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=MAX_FILE_BYTES)
        if not encoding["encoding"]:
            raise ValueError("it is not text; save it as CSV or JSON")
        text = data.decode(encoding["encoding"], errors="replace")
        text = _FENCE.sub("", re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a"))
        is_json = _JSON_START.match(text) or path.suffix.lower() == ".json"
        found = list(_read_json(text) if is_json else _read_table(text))
    except (ValueError, csv.Error) as error:
        raise CommandError(f"{path}: {error}") from None
    except RecursionError:
        raise CommandError(f"{path}: it is nested too deeply") from None
    if not found:
        raise CommandError(f"{path}: it holds no shapes")
    return [Shape.of(sizes, path.stem, name) for sizes, name in found]


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _order_in(text: str) -> str:
    """M, N and K in the order that the text first names them, if it names all three."""
    order = "".join(dict.fromkeys("".join(_AXES.findall(text)).upper().replace("X", "")))
    return order if len(order) == 3 else ""


def _check_remark(text: str, order: str) -> None:
    """A title or comment is not obeyed, so it must not suggest that sizes are in another order."""
    if (_order_in(text) or order) != order or (
        not _order_in(text) and _OTHER_HEADING.fullmatch(text)
    ):
        raise ValueError(
            f"{quoted(text)} may mean an order other than {'x'.join(order)}; "
            "label the sizes M, N and K, as a header does"
        )


def _record(fields: list[tuple[str, str]], thousands: str, order: str) -> Record:
    """Reads (column, text) pairs. `order` is that of the sizes in a column called shape."""

    def field(column: str) -> str | None:
        texts = [text for key, text in fields if tidy(key).lower() == column]
        if len(texts) > 1:
            raise ValueError(f"{column!r} is given {len(texts)} times")
        return texts[0] if texts else None

    def sizes_in(product: str) -> list[int]:
        sizes = parse_product(product, names := names_for(product, order))
        return [sizes[names.index(axis)] for axis in "GMNK" if axis in names]

    name = tidy(next(filter(None, map(field, _NAME_COLUMNS)), ""))
    product, texts = field("shape"), [field(axis) for axis in "mnk"]
    if product is not None and not any(texts):
        return sizes_in(product), name
    sizes = []
    for axis, text in zip("MNK", texts, strict=True):
        if text is None:
            raise ValueError(f"{axis} is missing")
        sizes.append(parse_size(text, axis, thousands))
    if product and looks_like_product(product) and sizes_in(product) != sizes:
        raise ValueError(f"the shape {quoted(product)} disagrees with M, N and K")
    return sizes, name


def _rows(text: str, delimiter: str) -> Rows:
    """Each row that is not blank or a Markdown rule, with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    for row in reader:
        cells = [tidy(cell) for cell in row]
        if any(cells) and not (delimiter == "|" and _RULE.fullmatch("".join(cells))):
            rows.append((line, cells))
        line = reader.line_num + 1
    return rows


def _heading(cells: list[str]) -> str:
    """The order that a row gives, if it is a heading such as "MxKxN" or "# M, K, N"."""
    text = " ".join(cells)
    rest = re.sub(r"\W|x|shapes?|order", "", text.lower())
    return _order_in(text) if len(rest) == 3 else ""


def _is_header(cells: list[str]) -> bool:
    columns = {cell.lower() for cell in cells}
    return columns >= {"m", "n", "k"} or "shape" in columns


def _is_triple(cells: list[str]) -> bool:
    return len(cells) == 3 and any(re.match(r"[-+]?\d", cell) for cell in cells)


def _is_title(cells: list[str]) -> bool:
    text = cells[0]
    return not any(cells[1:]) and not re.match(r"\W*\d", text) and not _THREE_SIZES.search(text)


def _split(text: str) -> tuple[str, Rows, int | None]:
    """The delimiter, the rows, and the header's index among them."""
    if hint := re.match(r'"?sep=(.)"?[,;]*\n', text, re.IGNORECASE):
        text = text[hint.end() - 1 :]
    tables = {mark: _rows(text, mark) for mark in (hint[1] if hint else _DELIMITERS)}
    headers = (
        (mark, index)
        for mark, rows in tables.items()
        for index, (_, cells) in enumerate(rows)
        # Split at spaces, a title such as "One shape a row" or "M x K x N" would pass for a header.
        if _is_header(cells) and not (mark == " " and _is_prose(cells))
    )
    commonest = max(tables, key=lambda mark: sum(_is_triple(cells) for _, cells in tables[mark]))
    mark, header = next(headers, (commonest, None))
    # A quote that is left open takes all later rows into its cell, and so a row added here.
    line, last = _rows(text + "\nend", mark)[-1]
    if last != ["end"]:
        raise ValueError(f'line {line}: a quote (") is never closed')
    return mark, tables[mark], header


def _is_prose(words: list[str]) -> bool:
    return bool(_COMMENT.match(words[0]) or _heading(words)) or "shape" in map(str.lower, words)


def _read_table(text: str) -> Iterator[Record]:
    mark, rows, start = _split(text)
    header = [] if start is None else rows[start][1]
    # The order of sizes that no column names, and whether a heading or a shape has settled it.
    order, is_settled, has_shapes = "MNK", False, False
    has_names = {"m", "n", "k"} <= set(map(str.lower, header))
    remarks = []
    for index, (line, cells) in enumerate(rows):
        with _at(f"line {line}"):
            is_above = start is not None and index < start
            if cells == header:
                continue
            if heading := _heading(cells):
                if has_names and not is_above:
                    _check_remark(mark.join(cells), _order_in(" ".join(header)))
                elif is_settled:
                    _check_remark(mark.join(cells), order)
                order, is_settled = heading, True
            elif is_above and not _COMMENT.match(cells[0]) and _has_sizes(cells):
                raise ValueError("a row of sizes comes before the header")
            elif (
                is_above
                or _COMMENT.match(cells[0])
                or (not header and not has_shapes and _is_title(cells))
            ):
                remarks.append((line, mark.join(filter(None, cells))))
            else:
                is_settled = has_shapes = True
                fields = _under(header, cells) if header else _bare(cells, order)
                yield _record(fields, "." if mark == ";" else ",", order)
    for line, remark in [] if has_names else remarks:
        with _at(f"line {line}"):
            _check_remark(remark, order)


def _has_sizes(cells: list[str]) -> bool:
    numbers = sum(re.fullmatch(r"[\d.,]+", cell) is not None for cell in cells)
    return numbers >= 3 or any(map(looks_like_product, cells))


def _under(header: list[str], cells: list[str]) -> list[tuple[str, str]]:
    fields = list(zip(header, cells, strict=False))
    names = [cell for key, cell in fields if key.lower() in _NAME_COLUMNS]
    if total := next(filter(_TOTAL.fullmatch, [cells[0], *names]), None):
        raise ValueError(f"{quoted(total)} marks a sum; delete the row or rename it")
    if any(cells[len(header) :]):
        raise ValueError(f"it has {len(cells)} cells, but the header has {len(header)}")
    return fields


def _bare(cells: list[str], order: str) -> list[tuple[str, str]]:
    """Without a header, a row is three sizes, in cells of their own or joined by x."""
    while not cells[-1]:
        cells.pop()
    if _is_triple(cells):
        return list(zip(order, cells, strict=True))
    if len(cells) == 1 and looks_like_product(cells[0]):
        return [("shape", cells[0])]
    raise ValueError("expected a header that names M, N and K, or those three sizes")


class _Object(list[tuple[str, Any]]):
    """A JSON object's pairs, so that a repeated key is seen."""


def _json_values(text: str) -> list[Any]:
    """One value, or one to a line. Numbers stay as they were written."""
    decoder = json.JSONDecoder(object_pairs_hook=_Object, parse_int=str, parse_float=str)
    values, offset, word = [], 0, re.compile(r"\S")
    while start := word.search(text, offset):
        try:
            value, offset = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}: not valid JSON: {_mistake(error)}") from None
        values.append(value)
    return values


def _mistake(error: json.JSONDecodeError) -> str:
    """The parser says only what it expected, which names none of the usual mistakes."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and rest.startswith(("]", "}")):
        return f"delete the comma before {rest[0]!r}"
    if rest.startswith(("//", "/*", "#")):
        return "comments are not allowed"
    if rest.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}")):
        return "text needs plain double quotes"
    return error.msg if rest else "the file ends too soon"


def _as_text(value: object) -> str:
    if isinstance(value, _Object):
        return "{...}"
    if isinstance(value, list):
        return "x".join(map(_as_text, value))
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _keys(pairs: list[tuple[str, Any]]) -> list[str]:
    return [tidy(key).lower() for key, _ in pairs]


def _json_items(top: Any) -> list[Any]:
    """The shapes in a file's only value: itself, its items, or those of its lists."""
    if type(top) is list and not (len(top) == 3 and all(str(size).isdigit() for size in top)):
        return top
    keys = _keys(top) if isinstance(top, _Object) else ["shape"]
    if keys.count("shapes") > 1:
        raise ValueError(f"'shapes' is given {keys.count('shapes')} times")
    if "shapes" in keys:
        items = top[keys.index("shapes")][1]
        items = items if type(items) is list else [items]
    elif {"m", "n", "k", "shape"} & set(keys):
        return [top]
    else:
        # Under any other key only objects are safe, since they name their sizes.
        items = [item for _, value in top if type(value) is list for item in value]
        if not all(isinstance(item, _Object) for item in items):
            return [top]
    if any(not isinstance(item, _Object) or "shape" in _keys(item) for item in items):
        for key, value in top:
            with _at(quoted(key)):
                _check_remark(_as_text(value), "MNK")
    return items


def _keywords(inputs: str) -> list[tuple[str, str]]:
    """tritonbench keeps a call as the Python text of (arguments, keywords)."""
    try:
        _, keywords = ast.literal_eval(inputs)
        return [(str(key), str(value)) for key, value in keywords.items()]
    except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError):
        raise ValueError(
            f"inputs is {quoted(inputs)}, but must be like ((), {{'M': 1, 'N': 2, 'K': 3}})"
        ) from None


def _read_json(text: str) -> Iterator[Record]:
    values = _json_values(text)
    for number, item in enumerate(_json_items(values[0]) if len(values) == 1 else values, 1):
        with _at(f"item {number}"):
            pairs = item if isinstance(item, _Object) else [("shape", item)]
            fields = [(key, _as_text(value)) for key, value in pairs]
            if "inputs" in dict(fields) and not {"m", "shape"} & set(_keys(fields)):
                fields += _keywords(dict(fields)["inputs"])
            yield _record(fields, ",", "MNK")
