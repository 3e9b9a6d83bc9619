"""The manual's Python samples run, and its links lead somewhere."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from ranks import run_ranks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def _samples(page):
    """Fragments that cannot run are fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _run_samples(page, folder):
    os.chdir(folder)
    names = {
        "torch": torch,
        "dist": dist,
        "bucketline": bucketline,
        "DistributedDataParallel": DistributedDataParallel,
        "batches": torch.randn(15, 4, 8).unbind(),
    }
    for number, sample in enumerate(_samples(page), 1):
        names["model"] = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Linear(32, 2))
        exec(compile(sample, f"{page.name}, sample {number}", "exec"), names)
        dist.barrier()


@pytest.mark.parametrize("page", [*filter(_samples, PAGES)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    run_ranks(2, _run_samples, page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
