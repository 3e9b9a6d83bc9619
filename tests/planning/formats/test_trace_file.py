import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bucketline._planning.formats.trace_file import (
    Layer,
    device_of,
    load_layers,
    load_trace,
    parse_layers,
    save_layers,
)
from planning.cases import SAMPLES

CLEAN = (SAMPLES / "layers.csv").read_text()
HEADER, *ROWS = CLEAN.splitlines()
CELLS = [line.split(",") for line in CLEAN.splitlines()]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def table(rows, delimiter=","):
    return "".join(delimiter.join(cells) + "\n" for cells in rows)


def with_thousands(text, separator, quote=""):
    return re.sub(
        r"\d{5,}", lambda m: quote + f"{int(m[0]):,}".replace(",", separator) + quote, text
    )


def load(tmp_path, content):
    path = tmp_path / "edited.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_layers(path)


def test_the_sample_becomes_buckets_in_backward_order():
    assert load_layers(SAMPLES / "layers.csv")[0] == Layer("stem", 0.002125, 0.00425, 37632)
    workload = load_trace(SAMPLES / "layers.csv")
    assert [(each.name, each.bytes) for each in workload.buckets] == [
        *(("head", 8196000), ("block 2", 4720640), ("block 1", 1180672), ("stem", 37632))
    ]
    assert [each.ready * 1e3 for each in workload.buckets] == pytest.approx(
        [0.75, 18.375, 40.25, 44.5]
    )
    assert (workload.forward, workload.rest) == pytest.approx((0.022, 0))


def test_leading_layers_without_gradients_keep_their_time(tmp_path):
    (tmp_path / "t.csv").write_text(f"{HEADER}\nresize,3,2,0\nlinear,1,1,8\n")
    workload = load_trace(tmp_path / "t.csv")
    assert (workload.forward, workload.backward, workload.rest) == pytest.approx((4e-3, 1e-3, 2e-3))


EDITS = {
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows": ("Größen\n" + CLEAN).replace("\n", "\r\n").encode("cp1252"),
    "appended to": CLEAN.encode("utf-8-sig") + "# Größen".encode("cp1252"),
    "another code page": ("レイヤー\n" + CLEAN).encode("shift_jis"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas in quotes": table([f'"{c}"'.replace(".", ",") for c in row] for row in CELLS),
    "thousands points": with_thousands(GERMAN, "."),
    "thousands spaces": with_thousands(GERMAN, "\N{NARROW NO-BREAK SPACE}"),
    "thousands commas": with_thousands(CLEAN, ",", '"'),
    "scientific": CLEAN.replace("8196000", "8.196E+06"),
    "headings": table([["Name", "FORWARD_MS", "Backward (ms)", " Bytes "], *CELLS[1:]]),
    "column order": table(row[::-1] for row in CELLS),
    "more columns": table(["", *row, "note", ""] for row in CELLS),
    "spaces": table(CELLS, " , "),
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n \n"),
    "titles": 'sep=;\nTimes, in "ms"; bytes\n"an open quote\n;;;\n' + GERMAN,
    "comments": CLEAN + "# the end\n",
    "header twice": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_a_spreadsheet_does_changes_nothing(tmp_path, edit):
    assert load(tmp_path, EDITS[edit]) == load_layers(SAMPLES / "layers.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "utf-32", "cp1252"])
def test_letters_and_separators_beyond_ascii(tmp_path, encoding):
    content = f"{HEADER}\nGröße €,1,2,4\N{NO-BREAK SPACE}000\n".encode(encoding)
    assert load(tmp_path, content) == [Layer("Größe €", 0.001, 0.002, 4000)]


def test_dtypes_and_the_device_survive_a_spreadsheet(tmp_path):
    layers = [Layer("a, b", 0.001, 0.002, 8, "bfloat16"), Layer("c", 0.003, 0.004, 16)]
    save_layers(layers, "cuda (Big, fast)", tmp_path / "saved.csv")
    saved = (tmp_path / "saved.csv").read_text()
    edited = saved.replace("# device: cuda (Big fast)", '"# Device: cuda (Big fast)",,,,')
    edited = edited.replace("bfloat16", " torch.BFloat16").replace(",float32", "")
    for text in (saved, edited):
        assert (load(tmp_path, text), device_of(text)) == (layers, "cuda (Big fast)")
    assert device_of(CLEAN) is None


def test_three_decimals_are_not_thousands(tmp_path):
    points = f"{HEADER}\na,1.250,2.500,8"
    for content in (points, points.replace(",", ";").replace(".", ",")):
        assert load(tmp_path, content) == [Layer("a", 0.00125, 0.0025, 8)]


FAULTS = {
    "a,-1,2,4": "row 3: forward_ms is negative: '-1'",
    "a,1,,4": "row 3: backward_ms is missing",
    "a,1,2": "row 3: bytes is missing",
    ",1,2,4": "row 3: name is missing",
    "a,1,fast,4": "row 3: backward_ms is not a number: 'fast'",
    "a,nan,2,4": "row 3: forward_ms is not a number",
    "a,1,inf,4": "row 3: backward_ms is not a number",
    "a,1e999,2,4": "row 3: forward_ms is too large",
    "a,1,2,4.5": "row 3: bytes is not a whole number",
    "a,1,5,2,5,4": "row 3: there are more cells than the header has",
    'a,"1,5",2,4': "row 3: forward_ms is '1,5', but other values have a decimal point",
    '"a,1,2,4\nb,1,2,4': "row 3: forward_ms is missing",
    "Total,0.5,1,8": "row 3: this is the sum of the rows above",
}


@pytest.mark.parametrize("row", FAULTS)
def test_a_bad_row_is_named(tmp_path, row):
    with pytest.raises(ValueError, match=re.escape(f"edited.csv: {FAULTS[row]}")):
        load(tmp_path, f"{HEADER}\nfirst,0.5,1,8\n{row}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("\n".join(ROWS), "there is no header"),
        (HEADER, "no layers"),
        ("title\nname,forward_ms,bytes\na,1,2", "row 2: the header lacks backward_ms"),
        ("name,forward_ms,backward_ms,bytes,Bytes\na,1,2,4,8", "two columns named bytes"),
        (
            f'{HEADER}\na,"1,234",2,4',
            "row 2: forward_ms is '1,234', which could mean 1.234 or 1234",
        ),
        (f"{HEADER}\na,1,2,0", "nothing to send"),
        (b"PK\x03\x04\x14\0\0\0xl/workbook.xml", "save a workbook as CSV"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0\0\0", "save a workbook as CSV"),
        (f"{HEADER},gradient_dtype\na,1,2,4,int7", "row 2: gradient_dtype must be one of float16"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(tmp_path, content)


def test_the_limits(tmp_path):
    with pytest.raises(ValueError, match="limit of 100,000 layers"):
        load(tmp_path, HEADER + "\na,1,1,4" * 100_001)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate((64 << 20) + 1)
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        load_layers(tmp_path / "huge.csv")


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 8), st.text(',;.\t\r\n"-e019 #é', max_size=6))
def test_any_damage_gives_layers_or_one_line(position, cut, inserted):
    try:
        layers = parse_layers(CLEAN[:position] + inserted + CLEAN[position + cut :], "t.csv")
    except ValueError as error:
        assert re.fullmatch(r"t\.csv: .+", str(error))
    else:
        assert all(min(layer[1:4]) >= 0 for layer in layers)
