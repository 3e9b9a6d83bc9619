"""The results page, whose tables stand between markers that name their section."""

from pathlib import Path

from bench.harness.processes import ROOT

PATH = ROOT / "docs" / "performance.md"


def replace_section(path: Path, name: str, markdown: str) -> None:
    opening, closing = f"<!-- bench: {name} -->\n", "<!-- end -->"
    before, _, rest = path.read_text().partition(opening)
    old, is_closed, after = rest.partition(closing)
    if not is_closed or "<!--" in old:
        raise ValueError(f"{path} needs the lines {opening.strip()} and {closing}")
    path.write_text(f"{before}{opening}\n{markdown}\n\n{closing}{after}")
