"""What the GPU check's steps need, and the wheels that go along to a machine without a network."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
CARRY = ROOT / "build" / "gpu-carry"
# A machine that is set up for torch has the other packages, or they are too large to carry.
CARRIED = ("accelerate", "charset-normalizer", "msgspec", "psutil", "pybind11", "pytest")
_TOOLS = ("cmake", "compute-sanitizer", "ninja", "nvcc")
_LOWEST = {
    **dict(re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())),
    "pytest": "8.4",  # for raises(check=)
}


def lack_of(name):
    """Empty if the package or the tool is there, and new enough."""
    if name in _TOOLS:
        return "" if shutil.which(name) else f"{name} is not on PATH"
    try:
        found = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return f"{name} is not installed"
    lowest = _LOWEST.get(name, "0")
    return "" if Version(found) >= Version(lowest) else f"{name} {found} is older than {lowest}"


def download_wheels(python_version):
    shutil.rmtree(CARRY / "wheels", ignore_errors=True)
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(12, 35)]
    options = ["--only-binary=:all:", f"--python-version={python_version}", *platforms]
    _pip("download", *options, "-c", ROOT / "constraints.txt", "-d", CARRY / "wheels", *CARRIED)


def install_wheels(site):
    """Only what this Python lacks goes into `site`, which is then first on its path."""
    shutil.rmtree(site, ignore_errors=True)
    lacking = [name for name in CARRIED if lack_of(name)]
    patterns = [f"{name.replace('-', '_')}-*.whl" for name in lacking]
    wheels = [each for pattern in patterns for each in (CARRY / "wheels").glob(pattern)]
    if wheels:
        _pip("install", "--no-index", "--no-compile", "--target", site, *wheels)
    sys.path.insert(0, str(site))


def _pip(command, *arguments):
    quiet = ["--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([sys.executable, "-m", "pip", command, *quiet, *arguments], check=True)


if __name__ == "__main__":
    download_wheels(sys.argv[1])
    print(f"Take {CARRY.relative_to(ROOT)} to the GPU's machine, along with the source.")
