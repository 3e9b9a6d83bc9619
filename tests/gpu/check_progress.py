"""What one call of the GPU check leaves for the next: its outcomes, and what it has built."""

import hashlib
import json
import shutil
import tarfile
import time

from check_needs import ROOT
from check_report import Outcome

_OUTCOMES = "progress.json"
_BUILT = "built.tar.gz"
_NATIVE = ("CMakeLists.txt", "csrc/**/*", "tests/cuda/**/*.cpp", "tests/cuda/**/*.h")
_PYTHON = ("python/**/*.py", "tests/**/*.py", "examples/*.py")


def _fingerprint(machine, patterns):
    digest = hashlib.sha256(machine.encode())
    for path in sorted(path for pattern in patterns for path in ROOT.glob(pattern)):
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()


class Progress:
    """It is read from the newest of the `sources`, and written to all `targets`, which are folders.

    `machine` names what the results and the build depend on, besides the source.
    """

    def __init__(self, machine, sources, targets):
        self._targets = list(dict.fromkeys(folder.resolve() for folder in targets))
        self._build = _fingerprint(machine, _NATIVE)
        self._code = _fingerprint(self._build, _PYTHON)
        self._archives = [folder / _BUILT for folder in sources if (folder / _BUILT).exists()]
        files = [folder / _OUTCOMES for folder in sources if (folder / _OUTCOMES).exists()]
        saved = [json.loads(file.read_text()) for file in files]
        newest = max(saved, key=lambda each: each["time"], default={"steps": {}})
        self._steps = newest["steps"]
        for folder in self._targets:
            folder.mkdir(parents=True, exist_ok=True)

    def outcome_of(self, name):
        if name not in self._steps:
            return None
        step = self._steps[name]
        return Outcome(*step["outcome"])._replace(is_outdated=step["code"] != self._code)

    def add(self, outcome):
        self._steps[outcome.name] = {"code": self._code, "outcome": outcome}
        for folder in self._targets:
            (folder / _OUTCOMES).write_text(json.dumps({"time": time.time(), "steps": self._steps}))

    def restore_build(self):
        """Returns whether there was one of this source."""
        for path in self._archives:
            with tarfile.open(path) as archive:
                if archive.pax_headers.get("comment") != self._build:
                    continue
                for member in archive:
                    # A file that another process has loaded must not be written over.
                    (target := ROOT / member.name).unlink(missing_ok=True)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(archive.extractfile(member).read())
                    target.chmod(member.mode)
            self._spread(path)
            return True
        return False

    def keep_build(self, files):
        path = self._targets[0] / _BUILT
        with tarfile.open(path, "w:gz", pax_headers={"comment": self._build}) as archive:
            for file in files:
                archive.add(file, file.relative_to(ROOT))
        self._spread(path)

    def _spread(self, path):
        for folder in self._targets:
            if folder != path.parent.resolve():
                shutil.copyfile(path, folder / _BUILT)
