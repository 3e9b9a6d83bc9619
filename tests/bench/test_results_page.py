"""The benchmark's sections and the page that they write."""

import re

import pytest

from bench.__main__ import SECTIONS, run_sections
from bench.harness import page
from bench.harness.cluster import UnavailableError
from bench.harness.run import Run


def test_the_pages_have_the_results_of_every_section():
    pages = "".join(path.read_text() for path in page.PATHS)
    blocks = re.findall(r"<!-- bench: (\S+) -->(.*?)<!-- end -->", pages, re.DOTALL)
    assert sorted(name for name, _ in blocks) == sorted(SECTIONS)
    assert all(f"*Section `{name}`, on " in text for name, text in blocks)


def _misses(run):
    run.at_least("Gain", 2, 1.5)


def _fails(run):
    raise RuntimeError("a wrong result")


def _cannot_run(run):
    raise UnavailableError("it needs root")


def test_only_a_section_that_ran_replaces_its_results(tmp_path, capsys):
    sections = {"fails": _fails, "skipped": _cannot_run, "misses": _misses}
    path = tmp_path / "page.md"
    path.write_text("".join(f"<!-- bench: {name} -->\nold\n<!-- end -->\n" for name in sections))
    (other := tmp_path / "other.md").write_text("prose")
    assert run_sections(sections, Run([], 1, tmp_path), [path, other]) == 1
    assert path.read_text().count("\nold\n") == 2
    assert "*Section `misses`" in path.read_text() and "Gain" not in path.read_text()
    printed, _, summary = capsys.readouterr().out.partition("## Summary")
    assert re.search(r"\| Gain +\| at least 2 \| +1.500 \| no ", printed)
    assert "fails: FAILED: a wrong result" in summary
    assert "skipped, since it needs root" in summary
    assert "missed 1 of its targets" in summary


def test_a_lost_marker_costs_no_text(tmp_path):
    path, text = tmp_path / "page.md", "<!-- bench: a -->\nprose\n<!-- bench: b -->\n<!-- end -->\n"
    path.write_text(text)
    with pytest.raises(ValueError, match="needs the lines"):
        page.replace_section([path], "a", "new")
    assert path.read_text() == text
