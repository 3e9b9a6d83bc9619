"""The manual's samples run, it covers every flag, and its links lead somewhere."""

import os
import re
import shlex

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline._cli import _Parser, main, make_parser
from bucketline._cli.run import _parse
from cli.command import run_command
from manual import PAGES, ROOT, samples
from ranks import run_ranks

WALK_THROUGH = ROOT / "docs" / "will-it-help.md"
COMMAND_LINE = ROOT / "docs" / "reference" / "cli.md"
OTHERS = [page for page in PAGES if page != WALK_THROUGH]
# The samples of frameworks.md run in tests/integrations.
WITH_PYTHON = [page for page in OTHERS if samples(page.read_text()) and page.stem != "frameworks"]
COMMAND = re.compile(r"^(?:\$ |  )?(?:torchrun .*-m )?bucketline (.*?)(?: +#.*)?$", re.MULTILINE)
COMMANDS = ("bench", "info", "simulate")


def _name(page):
    return str(page.relative_to(ROOT))


def _run_samples(page, folder):
    os.chdir(folder)
    names = {
        "torch": torch,
        "dist": dist,
        "bucketline": bucketline,
        "DistributedDataParallel": DistributedDataParallel,
        "batches": torch.randn(15, 4, 8).unbind(),
    }
    for number, sample in enumerate(samples(page.read_text()), 1):
        names["model"] = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Linear(32, 2))
        exec(compile(sample, f"{page.name}, sample {number}", "exec"), names)
        dist.barrier()


@pytest.mark.parametrize("page", WITH_PYTHON, ids=_name)
def test_python_samples_run(page, tmp_path):
    run_ranks(2, _run_samples, page, tmp_path)


def _help_of(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    return capsys.readouterr().out


def _commands_in_the_manual():
    blocks = [block for page in OTHERS for block in samples(page.read_text(), "sh|console")]
    return sorted({line for block in blocks for line in COMMAND.findall(block)})


@pytest.mark.parametrize("line", _commands_in_the_manual())
def test_commands_run(line):
    """A benchmark is cut short, and starts its own ranks in place of torchrun's."""
    if line.startswith("run "):  # the scripts are the reader's
        _parse(shlex.split(line.rstrip("\\"))[1:], _Parser)  # it exits at a bad flag
        return
    if "--device cuda" in line and not torch.cuda.is_available():
        make_parser().parse_args(shlex.split(line))
        pytest.skip("it needs a GPU")
    shorter = ["-b", "8", "-e", "1K", "-n", "1"] if line.startswith("bench") else []
    done = run_command([*shlex.split(line), *shorter], cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout


def test_the_walk_throughs_commands_read_what_its_samples_wrote(tmp_path, capsys, monkeypatch):
    run_ranks(2, _run_samples, WALK_THROUGH, tmp_path)
    monkeypatch.chdir(tmp_path)
    lines = COMMAND.findall("".join(samples(WALK_THROUGH.read_text(), "sh")))
    assert len(lines) >= 3
    for line in lines:
        assert main(shlex.split(line)) == 0
        assert re.match(r"On \d+ ranks, Bucketline ", capsys.readouterr().out)


@pytest.mark.parametrize("page", [COMMAND_LINE, WALK_THROUGH], ids=_name)
def test_the_simulators_sample_shows_what_it_prints(page, capsys, monkeypatch):
    """A line of `...` stands for lines that are left out."""
    (sample,) = samples(page.read_text(), "console")
    monkeypatch.chdir(ROOT)
    assert main(shlex.split(COMMAND.match(sample)[1])) == 0
    shown = sample.partition("\n")[2].split("...\n")
    printed = capsys.readouterr().out
    assert re.fullmatch(r"(?:.*\n)+".join(map(re.escape, shown)), printed), printed


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=" ".join)
def test_help_has_examples_that_parse(command, capsys):
    examples = COMMAND.findall(_help_of(command, capsys).partition("examples:")[2])
    assert len(examples) >= 2
    for line in examples:
        make_parser().parse_args(shlex.split(line))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_manual(command, capsys):
    flag = r"(?<![\w-])--?[a-z][\w-]*"
    options = _help_of([command], capsys).partition("examples:")[0]
    introduction, *sections = COMMAND_LINE.read_text().split("\n## ")
    (section,) = (each for each in sections if each.startswith(f"{command}\n"))
    assert set(re.findall(flag, options)) - set(re.findall(flag, introduction + section)) <= {"-h"}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "bench" / "results.md"], ids=_name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text())
    assert set(map(_name, PAGES)) - set(linked) == {"README.md"}


def test_pages_that_the_code_names_exist():
    sources = [
        path
        for folder in ("bench", "csrc", "examples", "python", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh")
    ]
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert named - set(map(_name, PAGES)) == set()
