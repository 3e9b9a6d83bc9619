"""The manual's pages, and the samples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def samples(text, language="python"):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_sample(page, heading, **names):
    """Runs the first sample under a heading, and returns the names that it leaves."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1]
    exec(compile(samples(section)[0], f"{page}, {heading}", "exec"), names)
    return names
