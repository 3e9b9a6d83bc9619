"""CSV as spreadsheets write it: any delimiter, titles above the header, and either decimal mark."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 200
_LONGEST_HEADER = 10_000
_SPACES = re.compile(r"(?<=\d)[ '’_](?=\d{3}(?!\d))")  # noqa: RUF001
_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d\d\d?)*[{group}]\d{{3}})(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}


class Row(NamedTuple):
    number: int  # as a spreadsheet or an editor counts, from 1
    cells: tuple[str, ...]  # in the order of the columns asked for


class Table(NamedTuple):
    delimiter: str
    rows: Iterator[Row]


def find_table(text: str, columns: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """Empty rows, comments and repeats of the header are left out. Raises ValueError.

    The `optional` columns follow the others in each row, and are empty if the table lacks them.
    """
    lines = io.StringIO(text, newline=None)
    wanted = [_key(column) for column in columns]
    nearest: tuple[int, int, list[str]] = (0, 0, [])
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(",;\t \n"))
    for number, line in itertools.islice(filled, _LINES_ABOVE_HEADER):
        for delimiter in _DELIMITERS:
            _, cells = next(_records([line[:_LONGEST_HEADER]], delimiter, number - 1))
            keys = [_key(cell) for cell in cells]
            found = sum(key in keys for key in wanted)
            if found == len(wanted):
                for column in (*columns, *optional):
                    if keys.count(_key(column)) > 1:
                        raise ValueError(f"row {number}: there are two columns named {column}")
                extra = [_key(column) for column in optional]
                return Table(delimiter, _rows(lines, delimiter, number, keys, wanted, extra))
            if found > nearest[0]:
                nearest = found, number, keys
    found, number, keys = nearest
    expected = f"a trace needs the columns {', '.join(columns)}"
    if found < 2:
        raise ValueError(f"{'there is no header' if text.strip() else 'it is empty'}; {expected}")
    missing = [column for column, key in zip(columns, wanted, strict=True) if key not in keys]
    raise ValueError(f"row {number}: the header lacks {' and '.join(missing)}; {expected}")


def _rows(
    lines: io.StringIO,
    delimiter: str,
    header_number: int,
    keys: list[str],
    wanted: list[str],
    extra: list[str],
) -> Iterator[Row]:
    positions = [keys.index(key) for key in wanted]
    width = 1 + max(position for position, key in enumerate(keys) if key)
    for number, cells in _records(lines, delimiter, header_number):
        filled = [cell for cell in cells if cell.strip()]
        if not filled or (len(filled) < len(wanted) and filled[0].lstrip().startswith("#")):
            continue
        if any(cell.strip() for cell in cells[width:]):
            hint = "; put a value with a comma in quotes" if delimiter == "," else ""
            raise ValueError(f"row {number}: there are more cells than the header has{hint}")
        picked = tuple(cells[at].strip() if at < len(cells) else "" for at in positions)
        if picked[-1][:1].isdigit() or [_key(cell) for cell in picked] != wanted:
            by_key = dict(zip(keys, cells, strict=False))
            yield Row(number, (*picked, *(by_key.get(key, "").strip() for key in extra)))


def _records(
    lines: io.StringIO | list[str], delimiter: str, lines_before: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = lines_before + 1
    try:
        for cells in reader:
            yield number, cells
            number = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"row {number}: {error}; is a quote left open?") from None


def _key(heading: str) -> str:
    """`Forward (ms)` and `forward_ms` have the same key."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def tidy(cell: str) -> str:
    """The cell without what a spreadsheet adds around and within a number."""
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell)
    text = text.replace("\N{MINUS SIGN}", "-").strip().removeprefix("'")
    if text.startswith('="') and text.endswith('"'):
        text = text[2:-1]
    return _SPACES.sub("", text)


def parse_number(text: str, decimal_mark: str) -> float | None:
    """None unless `text` is a number, given that the other mark only separates thousands."""
    if not _BY_DECIMAL_MARK[decimal_mark].fullmatch(text):
        return None
    return float(text.replace("," if decimal_mark == "." else ".", "").replace(",", "."))


def possible_marks(text: str) -> set[str]:
    return {mark for mark, pattern in _BY_DECIMAL_MARK.items() if pattern.fullmatch(text)}


def first_evidence(texts: Iterable[str]) -> str | None:
    """The decimal mark of the first number that can be read in only one way."""
    return next((marks.pop() for marks in map(possible_marks, texts) if len(marks) == 1), None)
