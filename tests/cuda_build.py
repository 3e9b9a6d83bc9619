"""Where `make test-all` has built the GPU path, if it found nvcc."""

import os
from pathlib import Path

from prerequisites import needs

ROOT = Path(__file__).parents[1]
BUILD = Path(os.environ.get("BUCKETLINE_BUILD_DIR", ROOT / "build" / "dev")).resolve()
PROGRAMS = BUILD / "tests" / "cuda"

needs_nvcc = needs((BUILD / "csrc" / "cuda").is_dir(), "a build with nvcc")


def built(folder, pattern):
    paths = sorted(folder.glob(pattern))
    assert paths, f"{folder / pattern} is missing; run `make test-all`"
    return paths[0]
