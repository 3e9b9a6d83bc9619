"""4,200 tweet-like texts, each with the mean of 20 people's ratings of its sentiment.

They are from C.J. Hutto and Eric Gilbert, "VADER: A Parsimonious Rule-based Model for Sentiment
Analysis of Social Media Text" (ICWSM 2014), and come in the source of their package.
"""

import subprocess
import sys
import tarfile

from bench.harness.cluster import UnavailableError
from bench.harness.processes import ROOT

_PACKAGE, _VERSION = "vaderSentiment", "3.3.2"
_SOURCE = ROOT / "build" / "data" / f"{_PACKAGE}-{_VERSION}.tar.gz"
_ARCHIVE = f"{_PACKAGE}-{_VERSION}/additional_resources/hutto_ICWSM_2014.tar.gz"
_TABLE = "hutto_ICWSM_2014/tweets_GroundTruth.txt"


def download() -> None:
    if _SOURCE.exists():
        return
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", _PACKAGE]
    if subprocess.run([*pip, "--dest", _SOURCE.parent, f"{_PACKAGE}=={_VERSION}"]).returncode:
        raise UnavailableError(f"the source of {_PACKAGE} cannot be downloaded")


def ratings() -> dict[str, float]:
    """By text, from -4 for the most negative to 4."""
    with (
        tarfile.open(_SOURCE) as source,
        tarfile.open(fileobj=source.extractfile(_ARCHIVE)) as data,
    ):
        lines = data.extractfile(_TABLE).read().splitlines()
    rows = (line.decode(errors="replace").split("\t", 2) for line in lines)
    return {text: float(rating) for _, rating, text in rows}
