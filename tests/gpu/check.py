"""Builds, tests and measures the GPU path, and prints one report. `make gpu-check` runs this."""

import argparse
import fnmatch
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import check_needs
import check_report
import check_tcp
import check_transports
import torch
from check_needs import CARRY, ROOT
from check_progress import Progress
from check_runner import Runner, Step

WORK = ROOT / "build" / "gpu-check"
PROGRAMS = WORK / "tests" / "cuda"
# Leaves time within 10 minutes for starting up and for the report.
SECONDS = 540
_MODULE = sysconfig.get_config_var("EXT_SUFFIX")
_PACKAGE = ("charset-normalizer", "msgspec", "numpy")
_FRAMEWORKS = {"lightning": ("lightning",), "transformers": ("transformers", "accelerate")}


class Steps:
    """For a machine with this many GPUs. With none, they rehearse on the stand-in."""

    def __init__(self, gpus):
        self._gpus = gpus
        self._device = "gpu" if gpus else "stand_in"
        self._programs = [f"kernel_{name}_on_{self._device}" for name in ("test", "bench")]
        self._python = [sys.executable, *([] if gpus else ["tests/python_on_stand_in.py"])]

    def building(self, capabilities):
        """With this interpreter's own packages. It installs in place, as `make build` does."""
        found = [sys.executable, "-m", "pybind11", "--cmakedir"]
        definitions = {
            "BUCKETLINE_CUDA": "ON",
            "BUCKETLINE_TESTS": "ON",
            "CMAKE_CUDA_ARCHITECTURES": ";".join(capabilities),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": subprocess.run(found, capture_output=True, text=True).stdout.strip(),
        }
        options = [f"-D{name}={value}" for name, value in definitions.items()]
        targets = ["extensions", *self._programs, *([] if self._gpus else ["bindings_on_stand_in"])]
        commands = {
            "configure": ["-S", ROOT, "-B", WORK, "-G", "Ninja", *options],
            "build": ["--build", WORK, "--target", *targets],
            "install": ["--install", WORK, "--prefix", ROOT / "python"],
        }
        needs = ("cmake", "ninja", "nvcc", "pybind11")
        return [Step(name, 600, ["cmake", *rest], needs=needs) for name, rest in commands.items()]

    def products(self):
        modules = [ROOT / "python" / "bucketline" / (name + _MODULE) for name in ("_core", "_cuda")]
        stand_in = [] if self._gpus else [f"_cuda{_MODULE}"]
        return [*modules, *(PROGRAMS / name for name in (*self._programs, *stand_in))]

    def by_worth(self):
        gpus = self._gpus
        kernel_test, kernel_bench = (PROGRAMS / name for name in self._programs)
        sizes = ["-b", "4K", "-e", "1G" if gpus > 1 else "16M", "-f", "8" if gpus > 1 else "64"]
        rates = [kernel_bench, *([] if gpus else ["16384"])]
        info = [*self._python, "-m", "bucketline", "info"]
        return [
            self.example("example"),
            self.versus_ddp(max(gpus, 2)),
            self.versus_ddp(1),
            self.pytest("training"),
            self.pytest("tcp"),
            *self.over_tcp(),
            Step("kernel-tests", 120, [kernel_test]),
            Step("kernel-rates", 60, rates, check_report.kernels),
            self.pytest("collectives", needs_gpu=True),
            self.pytest("failures"),
            self.pytest("overlap"),
            *self.benches("cuda", max(gpus, 2), sizes if gpus else ["-b", "4K", "-e", "4K"]),
            *(self.pytest("frameworks", framework) for framework in _FRAMEWORKS),
            self.pytest("memory", needs_gpu=True),
            Step("info", 60, info, check_report.verbatim, 2, _PACKAGE, hides_sharing=False),
            # On one GPU this is `make demo`.
            self.example(
                "example-peer", *(["--gpu-transport", "peer"] * (gpus > 1)), hides_sharing=False
            ),
            self.pytest("peers", needs_gpu=True),
            *map(self.transports, sorted({2, 4, max(gpus, 2)})),
            *(_sanitizer(tool, kernel_test) for tool in ("memcheck", "initcheck", "synccheck")),
        ]

    def example(self, name, *arguments, **options):
        small = [] if self._gpus else ["--steps", "14", "--width", "8", "--layers", "1"]
        command = [*self._python, "examples/train_lm.py", "--compare", *small, *arguments]
        return Step(name, 120, command, check_report.example, 2, _PACKAGE, **options)

    def versus_ddp(self, ranks):
        command = [*self._python, "tests/gpu/versus_ddp.py", *([] if self._gpus else ["--tiny"])]
        render = self._cautioned(check_report.versus_ddp, ranks)
        return Step(f"versus-ddp-{ranks}", 180, command, render, ranks, _PACKAGE)

    def over_tcp(self):
        def step(name, gbit, work, render, *needs):
            bench = [*self._python, "tests/gpu/tcp_bench.py", work, *["--tiny"] * (not self._gpus)]
            command = [sys.executable, "tests/gpu/on_two_hosts.py", gbit, *bench]
            return Step(name, 180, command, render, needs=(*_PACKAGE, *needs))

        return [
            step("tcp-training", "1", "training", check_tcp.training, "transformers"),
            step("tcp-all-reduce", "0", "all-reduce", check_tcp.all_reduce),
            step("tcp-floor", "1", "all-reduce", check_tcp.all_reduce),
        ]

    def pytest(self, file, framework=None, **options):
        # Uncaptured, or a hang would take the ranks' output with it.
        flags = ["-v", "--capture=no", "--tb=short", "--no-header", "--durations=3"]
        flags += ["-m", self._device, *(["-k", framework] if framework else [])]
        command = [sys.executable, "-m", "pytest", *flags, f"tests/gpu/test_device_{file}.py"]
        needs = (*_PACKAGE, "pytest", *_FRAMEWORKS.get(framework, ()))
        return Step(framework or file, 300, command, needs=needs, **options)

    def benches(self, device, ranks, sizes):
        variants = {
            "auto": ["--compare"],
            "ring": ["--algorithm", "ring"],
            "int8": ["--compression", "int8"],
            "int4": ["--compression", "int4"],
        }
        python = self._python if device == "cuda" else [sys.executable]
        command = [*python, "-m", "bucketline", "bench", "all_reduce", "--json"]
        command += ["--device", device, "-n", "10", *sizes]
        render = self._cautioned(check_report.collectives, ranks)
        return [
            Step(f"bench-{name}", 90, [*command, *options], render, ranks, _PACKAGE)
            for name, options in variants.items()
        ]

    def transports(self, ranks):
        command = [sys.executable, "tests/gpu/transport_bench.py", "1", "16", "128"]
        render = check_transports.render
        return Step(f"transports-{ranks}", 120, command, render, ranks, _PACKAGE, needs_gpu=True)

    def _cautioned(self, render, ranks):
        caution = "The ranks share one GPU, or have none, so these times say nothing of speed.\n\n"
        return render if ranks <= self._gpus else lambda output: caution + render(output)


def _sanitizer(tool, program):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", program]
    return Step(tool, 180, command, needs=("compute-sanitizer",), needs_gpu=True)


def chosen(steps, patterns):
    names = [step.name for step in steps]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ValueError(f"no step is called {pattern!r}; there are {', '.join(names)}")
    wanted = {name for pattern in patterns for name in fnmatch.filter(names, pattern)}
    return [step for step in steps if step.name in wanted]


def describe_machine(gpus):
    """All that a build or a result depends on."""
    software = f"Python {sys.version.split()[0]}, torch {torch.__version__}"
    if not gpus:
        return f"The stand-in for CUDA and NCCL, and no GPU. {software}"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    driver = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{gpus} x {torch.cuda.get_device_name()}, driver {driver}, {software}, NCCL {nccl}"


def set_up_environment():
    site = WORK / "site"
    check_needs.install_wheels(site)

    def extend(name, before=(), after=()):
        folders = [*before, os.getenv(name), *after]
        os.environ[name] = os.pathsep.join(map(str, filter(None, folders)))

    extend("PYTHONPATH", [ROOT / "python", site])
    extend("PATH", [Path(sys.executable).parent], ["/usr/local/cuda/bin"])
    # Whatever plugins the machine has for pytest, the tests need none.
    os.environ.update(BUCKETLINE_BUILD_DIR=str(WORK), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help="names, or patterns like 'bench*', to run again")
    parser.add_argument("--report", type=Path, default=WORK / "report.md")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for this call")
    parser.add_argument("--rehearse", action="store_true", help="on the stand-in, without a GPU")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    gpus = 0 if arguments.rehearse else torch.cuda.device_count()
    if not (gpus or arguments.rehearse):
        parser.error("torch sees no GPU")
    set_up_environment()
    plan = Steps(gpus)
    steps = plan.by_worth()
    try:
        named = chosen(steps, arguments.steps)
    except ValueError as error:
        parser.error(str(error))

    machine = describe_machine(gpus)
    progress = Progress(machine, [WORK, CARRY], [WORK, arguments.report.parent])
    memory = shutil.disk_usage("/dev/shm").total >> 20
    heading = (
        f"{machine}, {os.cpu_count()} cores, {memory:,} MiB in /dev/shm, {time.strftime('%F')}"
    )
    capabilities = {"{}{}".format(*torch.cuda.get_device_capability(i)) for i in range(gpus)}
    building = plan.building(sorted(capabilities) or ["90"])
    runner = Runner([*building, *steps], progress, heading, arguments.report, deadline, gpus)
    is_built = progress.restore_build()
    if not is_built and (is_built := all(map(runner.run, building))):
        progress.keep_build(plan.products())
    for step in (named or runner.unfinished(steps)) if is_built else ():
        runner.run(step)
    passed = runner.write_report()
    print(f"\n{arguments.report.read_text()}\nThe report is also in {arguments.report}")
    return 0 if is_built and passed else 1


if __name__ == "__main__":
    sys.exit(main())
