"""What nvcc made, and NCCL's real header and library. None of it needs a GPU."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from cuda_build import BUILD, ROOT, built, needs_nvcc

NCCL = ROOT / "build" / "nccl"
HEADER = "nvidia/nccl/include/nccl.h"
LIBRARY = "nvidia/nccl/lib/libnccl.so.2"


def _run(*command, **environment):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )


def _python(code, **environment):
    done = _run(sys.executable, "-c", code, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def _with_module(code):
    """Runs code that has the real `_cuda`, in a process without torch and so without its NCCL."""
    folder = built(BUILD / "csrc" / "cuda", "_cuda*.so").parent
    return _python(f"import sys; sys.path.append({str(folder)!r}); import _cuda\n{code}")


def _compile_command(source):
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = (entry["command"] for entry in entries if entry["file"].endswith(source))
    return shlex.split(next(each for each in commands if "bucketline_cuda_device" in each))


def _header_version():
    header = built(NCCL, HEADER).read_text()
    parts = ("MAJOR", "MINOR", "PATCH")
    return ".".join(re.search(rf"#define NCCL_{part} (\d+)", header)[1] for part in parts)


@needs_nvcc
def test_module_needs_no_driver_and_no_nccl():
    loaded = _with_module("print(open('/proc/self/maps').read())")
    assert "_cuda." in loaded
    assert not re.search(r"libcuda|libnccl|libtorch", loaded)


@needs_nvcc
def test_compiled_from_turing_on():
    command = " ".join(_compile_command("reduce.cu"))
    assert {"sm_75", "sm_80", "sm_90"} <= set(re.findall(r"sm_\d+", command))
    assert re.search(r"code=\[compute_\d+,", command), "later GPUs need PTX"


@needs_nvcc
@pytest.mark.skipif(os.environ.get("STRICT") != "ON", reason="needs STRICT=ON, as in CI")
def test_a_register_spill_fails_the_strict_build():
    assert "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror" in _compile_command("reduce.cu")


@needs_nvcc
@pytest.mark.parametrize(("source", "kernels"), [("copy", 5), ("reduce", 8), ("codec", 12)])
def test_every_kernel_but_int4s_moves_128_bits_at_a_time(source, kernels):
    paths = sorted((BUILD / "csrc" / "cuda" / "ptx").glob(f"{source}.compute_*.ptx"))
    assert len(paths) >= 3
    for path in paths:
        entries = path.read_text().split(".entry ")[1:]
        assert len(entries) == kernels
        for entry in entries:
            where = f"{entry.split('(')[0]} in {path.name}"
            # With int4 a thread takes one element of each subcell, and a warp's accesses coalesce.
            for access in () if "int4" in where else ("ld", "st"):
                assert re.search(rf"{access}\.global(\.nc)?\.(v4\.\w32|v2\.\w64)", entry), where
            # It would round once where the host rounds twice.
            assert not re.search(r"\b(fma|mad)\.rn\.f(32|64)", entry), where


@needs_nvcc
def test_declarations_match_the_real_header():
    command = _compile_command("nccl/library.cpp")
    source = ROOT / "tests" / "cuda" / "nccl_declarations.cpp"
    flags = command[: command.index("-o")]
    done = _run(*flags, "-isystem", built(NCCL, HEADER).parent, "-fsyntax-only", source)
    assert done.returncode == 0, done.stderr


@needs_nvcc
def test_loads_the_real_library():
    library = str(built(NCCL, LIBRARY))
    assert _with_module(f"print(*_cuda.nccl_version({library!r}), sep='.')") == _header_version()


@needs_nvcc
def test_prefers_the_copy_that_is_already_loaded():
    library = str(built(NCCL, LIBRARY))
    code = f"import ctypes; ctypes.CDLL({library!r})\n"
    code += "print(*_cuda.nccl_version('/no/such/nccl'), sep='.')"
    assert _with_module(code) == _header_version()


@needs_nvcc
def test_missing_library_says_what_to_install():
    code = "try: _cuda.nccl_version('/no/such/nccl')\nexcept RuntimeError as error: print(error)"
    assert "nvidia-nccl-cu12" in _with_module(code)


@needs_nvcc
def test_info_reports_the_build():
    done = _run(sys.executable, "-m", "bucketline", "info", "--json", PYTHONPATH=str(NCCL))
    facts = json.loads(done.stdout)
    assert facts["cuda_built"] is True
    assert {"sm_75", "sm_80", "sm_90"} <= set(facts["cuda_architectures"])
    # A CUDA build of torch has loaded its own.
    assert re.fullmatch(r"2\.\d+\.\d+", facts["nccl_version"])


def test_without_the_module_the_error_says_how_to_rebuild():
    code = """
import sys
sys.modules["bucketline._cuda"] = None
from bucketline import Error
from bucketline._comm import gpu
facts = gpu.describe()
assert (facts.pop("cuda_built"), facts.pop("cuda_architectures")) == (False, [])
assert "nccl_version" in facts and set(facts.values()) == {None}
try:
    gpu.Gpu(rank=0, hosts=(0,), lanes=1, transport='auto', network='auto', timeout=1,
            exchange=None).open(0, None)
except Error as error:
    print(error)
"""
    assert "cmake.define.BUCKETLINE_CUDA=ON" in _python(code)


@pytest.mark.parametrize(
    ("option", "words"),
    [("AUTO", "without the GPU path"), ("ON", "BUCKETLINE_CUDA is ON"), ("MAYBE", "must be AUTO")],
)
def test_option_without_a_working_nvcc(option, words, tmp_path):
    options = [f"-DBUCKETLINE_CUDA={option}", "-DBUCKETLINE_PYTHON=OFF"]
    cmake = [sys.executable, "-m", "cmake", "-S", ROOT, "-B", tmp_path]
    done = _run(*cmake, *options, CUDACXX=str(tmp_path / "nvcc"))
    assert (done.returncode == 0) == (option == "AUTO")
    assert words in done.stdout + done.stderr
    assert not (tmp_path / "csrc" / "cuda").exists()
