"""Reads rows from JSONL, JSON, CSV, TSV and Parquet files, as people really save them."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet

from tandem_rl.addons import literals
from tandem_rl.console import UserError, warn
from tandem_rl.problems import Row

NumberedRows = Iterator[tuple[int, Row]]  # each with its line, or with its place in an array
MAX_FILE_BYTES = 2**31
MAX_ROW_CHARACTERS = 2**23
MAX_CELLS = 2**27  # of a table, whose short rows are filled out
# R2E-Gym's records of each fix. They are most of its bytes, and no episode needs them.
UNREAD = {"parsed_commit_content", "execution_result_content"}
_ENCODINGS = [
    "ascii",
    "cp1252",
    *(f"utf-{n}" for n in "8 8-sig 16 16-le 16-be 32 32-le 32-be".split()),
]
SUFFIXES = ".jsonl .ndjson .json .csv .tsv .parquet".split()
_BLANK = re.compile(r"[\s\ufeff\x1a]*")


def read(path: Path, is_known: Callable[[str], bool]) -> NumberedRows:
    """`is_known` tells a column's name, so that a table's header can be found under a title."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of 2 GiB; train on a sample of it")
    kind = path.suffix.lower()
    if kind == ".parquet":
        return _parquet(path)
    if kind in (".csv", ".tsv"):
        return _table(path, _text(path), is_known)
    return _json(path, _text(path))


def _text(path: Path) -> str:
    data = path.read_bytes()
    detected = chardet.detect(data, max_bytes=MAX_FILE_BYTES, include_encodings=_ENCODINGS)
    encoding = detected["encoding"]
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: unknown encoding; save it as UTF-8") from None
    if encoding and not encoding.lower().startswith(("utf", "ascii")):
        warn(
            f"{path} is not UTF-8, so it is read as {encoding}. If that is wrong, save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json(path: Path, text: str) -> NumberedRows:
    """Any run of JSON objects, each on one line or on several, and perhaps inside an array."""

    def skip(at: int) -> int:
        return _BLANK.match(text, at).end()  # type: ignore[union-attr]

    at = skip(0)
    line = 1
    counted = 0
    if in_array := text.startswith("[", at):
        at = skip(at + 1)
    while at < len(text):
        if in_array and text[at] == "]":
            in_array = False
            at = skip(at + 1)
            continue
        line += text.count("\n", counted, at)
        counted = at
        try:
            row, end = literals.json_at(text, at, literals.LENIENT)
        except ValueError as error:
            raise UserError(f"{path}, line {line}: not valid JSON: {error}") from None
        if not isinstance(row, dict):
            raise UserError(f'{path}, line {line}: a row must be an object, like {{"prompt": ...}}')
        if end - at > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {line}: a row may have {MAX_ROW_CHARACTERS} characters")
        yield line, row
        at = skip(end)
        if text.startswith(",", at):
            at = skip(at + 1)
    if in_array:
        raise UserError(f"{path}, line {line}: the array never closes; is the file cut off?")


def _records(text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it begins."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; check its quotation marks") from None


def _table(path: Path, text: str, is_known: Callable[[str], bool]) -> NumberedRows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    start, delimiter, header = _find_header(path, text, is_known)
    if not any(map(is_known, header)) and any(map(_is_no_name, header)):
        raise UserError(
            f"{path}, line {start}: this is a problem, so the header row is missing. Add a first "
            f"line that names the columns, such as {f'question{delimiter}answer'!r}"
        )
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UserError(
            f"{path}, line {start}: two columns are named {repeated[0]!r:.80}; rename one"
        )
    # What is above the header is not read, but its lines still count.
    below = "\n" * (start - 1) + text.rstrip("\x1a").split("\n", start - 1)[-1]
    rows = []
    try:
        for line, cells in _records(below, delimiter):
            if any(cells[len(header) :]):
                raise ValueError(
                    f"line {line}: {len(cells)} cells under {len(header)} columns; "
                    f"put quotes round text that contains {delimiter!r}"
                )
            if any(cells) and cells != header:
                rows.append((line, cells))
        if len(rows) * len(header) > MAX_CELLS:
            raise ValueError(f"line {start}: the table is over the limit of {MAX_CELLS} cells")
        if len(rows) > 1 and _is_total(rows[-1][1]):
            raise ValueError(f"line {rows[-1][0]}: this is a spreadsheet's total; remove the row")
    except ValueError as error:
        raise UserError(f"{path}, {error}") from None
    for line, cells in rows:
        if delimiter == ";":
            cells = [_decimal_comma(f"{path}, line {line}", cell) for cell in cells]
        pairs = itertools.zip_longest(header, cells, fillvalue="")
        yield line, {name: cell for name, cell in pairs if name}


def _is_no_name(cell: str) -> bool:
    """A number or a sentence."""
    return bool(re.fullmatch(r"-?[\d.,]+", cell)) or (cell.count(" ") > 2 and cell[-1] in "?.")


def _is_total(cells: list[str]) -> bool:
    """The word, and then only numbers."""
    is_named = next(filter(None, cells)).lower() in ("total", "grand total")
    return is_named and not any(map(str.isalpha, "".join(cells[1:])))


def _find_header(
    path: Path, text: str, is_known: Callable[[str], bool]
) -> tuple[int, str, list[str]]:
    """The first record that has a known name and several cells, with its line and its delimiter.

    So a title above it is passed over, and so is all that is below it. Failing that, it is the
    first that has either.
    """
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    start = text[:MAX_ROW_CHARACTERS]
    found: dict[tuple, tuple[int, str, list[str]]] = {}  # by rank
    readings = {
        each: dict(itertools.islice(_records(start, each, strict=False), 30))
        for each in (usual, *",;\t|")
    }
    for delimiter, records in readings.items():
        for line in set(records).intersection(*readings.values()):  # so not inside a quoted cell
            cells = records[line]
            known = sum(map(is_known, cells[:10_000]))
            is_split = sum(map(bool, cells)) > 1
            if any(cells) and not cells[0].lower().startswith("sep="):
                rank = known > 0, is_split, -line, known
                found.setdefault(rank, (line, delimiter, cells))
    return found[max(found)] if found else (1, usual, [""])


def _decimal_comma(where: str, cell: str) -> str:
    """Spreadsheets separate with semicolons where 1,5 means one and a half."""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}[,.]\d{3}", cell):
        whole = re.sub("[,.]", "", cell)
        raise UserError(f"{where}: is {cell} a decimal or thousands? Write {cell}0 or {whole}")
    return cell.replace(",", ".") if re.fullmatch(r"[-+]?\d+,\d+", cell) else cell


def _parquet(path: Path) -> NumberedRows:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"reading {path} needs pyarrow: install Tandem's data extra") from None
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None
    return from_python(rows)


def from_python(rows: Iterable[Any]) -> NumberedRows:
    """Copies of the rows as JSON values, in which dates and such become text."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise UserError(f"row {number} of the dataset must be a dict, not {row!r:.80}")
        row = {name: value for name, value in row.items() if name not in UNREAD}
        try:
            text = json.dumps(row, default=_plain, ensure_ascii=False)
            if len(text) > MAX_ROW_CHARACTERS:
                raise ValueError(f"it is over {MAX_ROW_CHARACTERS} characters")
            row = literals.from_json(text, literals.LENIENT)
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"row {number} of the dataset cannot be used: {error}") from None
        yield number, row


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
