"""Layer traces: CSV files of `name,forward_ms,backward_ms,bytes`, in forward order."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bucketline._planning.formats.files import (
    MAX_LAYERS,
    StrPath,
    blaming,
    read_text,
    write_atomically,
)
from bucketline._planning.formats.spreadsheet import (
    Row,
    find_table,
    first_evidence,
    parse_number,
    possible_marks,
    tidy,
)
from bucketline._planning.model.workload import NUMBER_BYTES, Bucket, Parameter, Workload

COLUMNS = ("name", "forward_ms", "backward_ms", "bytes")
_DTYPE_COLUMN = "gradient_dtype"
_PACKED_COLUMN = "packed_bytes"
_DEVICE_COMMENT = re.compile(
    r'^[ ",;|\t]*# *device: *(\w[^,;|"\t\r\n]*)', re.IGNORECASE | re.MULTILINE
)
# The name of a row without bytes, whose backward time is the optimizer's step.
UPDATE = "(optimizer)"
_LARGEST = 1e13
_MARK_NAMES = {".": "point", ",": "comma"}


class Layer(NamedTuple):
    name: str
    forward: float
    backward: float
    bytes: int
    dtype: str = "float32"
    packed: int | None = None  # its bytes after lossless coding


def save_layers(layers: Sequence[Layer], device: str, path: StrPath) -> None:
    """`device` is its type, and then any words that tell which it was."""
    text = io.StringIO()
    text.write(f"# device: {' '.join(re.sub('[,;|]', ' ', device).split())}\n")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((*COLUMNS, _DTYPE_COLUMN, _PACKED_COLUMN))
    for name, forward, backward, *others in layers:
        writer.writerow((name, f"{forward * 1e3:.4f}", f"{backward * 1e3:.4f}", *others))
    write_atomically(path, text.getvalue().encode())


def device_of(text: str) -> str | None:
    """What a trace says that it was recorded on."""
    found = _DEVICE_COMMENT.search(text)
    return " ".join(found[1].split()) if found else None


def load_layers(path: StrPath) -> list[Layer]:
    """Raises OSError, or a ValueError of one line that names the file, the row and the cause."""
    return parse_layers(read_text(path), str(path))


def parse_layers(text: str, source: str) -> list[Layer]:
    with blaming(source):
        table = find_table(text, COLUMNS, [_DTYPE_COLUMN, _PACKED_COLUMN])
        rows = list(itertools.islice(table.rows, MAX_LAYERS + 1))
        if len(rows) > MAX_LAYERS:
            raise ValueError(f"there are more than the limit of {MAX_LAYERS:,} layers")
        if not rows:
            raise ValueError("there are no layers below the header")
        rows = [Row(row.number, (row.cells[0], *map(tidy, row.cells[1:]))) for row in rows]
        decimal_mark = _decimal_mark(rows, table.delimiter)
        layers = [_layer(row, decimal_mark) for row in rows]
        _refuse_total(rows[-1], layers)
        if not any(layer.bytes for layer in layers):
            raise ValueError("no layer has any bytes, so there is nothing to send")
    return layers


def load_trace(path: StrPath) -> Workload:
    return workload_of(load_layers(path), Path(path).stem)


def workload_of(layers: Sequence[Layer], model: str) -> Workload:
    """Each layer with gradients is a bucket. The others add their time to the next."""
    buckets, forwards = [], []
    ready = forward = 0.0
    starts = [0.0, *itertools.accumulate(layer.forward for layer in layers[:-1])]
    for layer, start in zip(reversed(layers), reversed(starts), strict=True):
        ready, forward = ready + layer.backward, forward + layer.forward
        if layer.bytes:
            parameter = Parameter(layer.name, layer.bytes, packed=layer.packed)
            buckets.append(Bucket((parameter,), layer.dtype, ready, start))
            forwards.append(forward)
            forward = 0.0
    rest = ready - buckets[-1].ready
    update = min(rest, sum(layer.backward for layer in layers if layer.name == UPDATE))
    return Workload(model, tuple(buckets), sum(forwards) + forward, rest, tuple(forwards), update)


def _decimal_mark(rows: list[Row], delimiter: str) -> str:
    times = [text for row in rows for text in row.cells[1:3]]
    mark = first_evidence(times) or first_evidence(row.cells[3] for row in rows)
    if mark is not None:
        return mark
    # Every number is like 12, 1.234 or 1,234. A time has decimals far more often than thousands.
    used = {mark for mark in ".," if any(mark in text for text in times)}
    if len(used) == 1 and used != {delimiter}:
        return used.pop()
    for row in rows:
        for column, text in zip(COLUMNS[1:3], row.cells[1:3], strict=True):
            if "," in text and possible_marks(text):
                raise ValueError(
                    f"row {row.number}: {column} is {text!r}, which could mean "
                    f"{text.replace(',', '.')} or {text.replace(',', '')}; write one of those"
                )
    return "," if delimiter == ";" else "."


def _layer(row: Row, decimal_mark: str) -> Layer:
    def number(column: str, text: str) -> float:
        try:
            return _number(text, decimal_mark, whole=column.endswith("bytes"))
        except ValueError as error:
            raise ValueError(f"row {row.number}: {column} {error}") from None

    name, *texts, written_dtype, written_packed = row.cells
    forward, backward, size = map(number, COLUMNS[1:], texts)
    packed = int(number(_PACKED_COLUMN, written_packed)) if written_packed else None
    if packed is not None and packed > size:
        raise ValueError(
            f"row {row.number}: {_PACKED_COLUMN} is {packed:,}, more than its {size:,.0f} bytes"
        )
    if not name:
        raise ValueError(f"row {row.number}: name is missing")
    dtype = written_dtype.casefold().removeprefix("torch.") or "float32"
    if dtype not in NUMBER_BYTES:
        raise ValueError(
            f"row {row.number}: {_DTYPE_COLUMN} must be one of {', '.join(NUMBER_BYTES)}; "
            f"got {written_dtype[:30]!r}"
        )
    return Layer(" ".join(name.split()), forward / 1e3, backward / 1e3, int(size), dtype, packed)


def _number(text: str, decimal_mark: str, *, whole: bool) -> float:
    if not text:
        raise ValueError("is missing")
    shown = repr(text if len(text) <= 30 else text[:27] + "...")
    value = parse_number(text, decimal_mark)
    if value is None and possible_marks(text):
        raise ValueError(f"is {shown}, but other values have a decimal {_MARK_NAMES[decimal_mark]}")
    if value is None:
        raise ValueError(f"is not a number: {shown}")
    if value < 0:
        raise ValueError(f"is negative: {shown}")
    if value > _LARGEST:
        raise ValueError(f"is too large: {shown}")
    if whole and not value.is_integer():
        raise ValueError(f"is not a whole number: {shown}")
    return abs(value)


def _refuse_total(last_row: Row, layers: list[Layer]) -> None:
    """A row of sums, read as a layer, would silently double the model."""
    *others, last = layers
    is_named_so = re.search(r"\b(total|sum)", last.name, re.IGNORECASE)
    if is_named_so and last.bytes == sum(each.bytes for each in others):
        raise ValueError(f"row {last_row.number}: this is the sum of the rows above; delete it")
