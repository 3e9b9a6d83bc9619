"""Reading files of bounded size, and writing files that are never seen half written."""

import codecs
import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]

MAX_FILE_BYTES = 64 << 20
MAX_LAYERS = 100_000
WHAT_IS_READ = (
    "A profile comes from state.save_profile, and a layer trace from bucketline.record_trace"
)

_ZIP, _OLD_WORKBOOK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_COMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
}


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("bucketline.cp1252", _as_windows_1252)


def read_text(path: StrPath) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, or in Excel's Windows-1252."""
    with Path(path).open("rb") as file:
        # A pipe has no size to ask for, so the read is bounded too.
        too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
        data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    if too_large or len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    text = data.decode(json.detect_encoding(data), "bucketline.cp1252")
    if "\0" in text or data.startswith((_ZIP, *_COMPRESSORS)):
        raise ValueError(f"{path}: {_why_not_text(data)}")
    return text.lstrip("\ufeff")


def _why_not_text(data: bytes) -> str:
    is_workbook = b"xl/workbook" in data or b"opendocument.spreadsheet" in data
    if data.startswith(_OLD_WORKBOOK) or (data.startswith(_ZIP) and is_workbook):
        return "this is a workbook; save the spreadsheet as CSV"
    for signature, compressor in _COMPRESSORS.items():
        if data.startswith(signature):
            return f"this file is compressed with {compressor}; unpack it first. {WHAT_IS_READ}"
    kind = "a zip archive, or a file of torch.save" if data.startswith(_ZIP) else "not a text file"
    return f"this is {kind}. {WHAT_IS_READ}"


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Puts `place` in front of a ValueError's message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def write_atomically(path: StrPath, data: bytes) -> None:
    """Leaves either the old file or the whole new one, whenever the process dies."""
    if Path(path).exists() and not Path(path).is_file():
        Path(path).write_bytes(data)  # a pipe or a device must not be replaced
        return
    target = Path(path).resolve()
    temporary = target.with_name(f".bucketline-{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
