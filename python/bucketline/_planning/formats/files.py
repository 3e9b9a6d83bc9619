"""Reading text files of bounded size, and writing files that are never seen half written."""

import codecs
import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

StrPath = str | os.PathLike[str]

MAX_FILE_BYTES = 64 << 20
MAX_LAYERS = 100_000
WHAT_IS_READ = (
    "A profile comes from state.save_profile, and a layer trace from bucketline.record_trace"
)
# Latin-1 takes the few bytes that Windows-1252 leaves undefined.
_ENCODINGS = "utf_8 utf_16 utf_16_be utf_16_le utf_32 utf_32_be utf_32_le cp1252 latin_1"


def read_text(path: StrPath) -> str:
    import charset_normalizer  # here, since a job that reads no file need not load it

    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    data = data.removeprefix(codecs.BOM_UTF8)  # what was appended to it may be in another encoding
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS.split(), threshold=100)
    text = str(matches.best())
    if "\0" in text:
        raise ValueError(
            f"{path}: this is not a text file; unpack an archive, or save a workbook as CSV. "
            f"{WHAT_IS_READ}"
        )
    return text.lstrip("\ufeff")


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
