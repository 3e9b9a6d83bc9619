"""The results pages, whose tables stand between markers that name their section."""

from collections.abc import Sequence
from pathlib import Path

from bench.harness.processes import ROOT

PATHS = (ROOT / "docs" / "performance.md", ROOT / "bench" / "results.md")


def replace_section(pages: Sequence[Path], name: str, markdown: str) -> None:
    opening, closing = f"<!-- bench: {name} -->\n", "<!-- end -->"
    path = next((each for each in pages if opening in each.read_text()), pages[-1])
    before, _, rest = path.read_text().partition(opening)
    old, is_closed, after = rest.partition(closing)
    if not is_closed or "<!--" in old:
        raise ValueError(f"{path} needs the lines {opening.strip()} and {closing}")
    path.write_text(f"{before}{opening}\n{markdown}\n\n{closing}{after}")
