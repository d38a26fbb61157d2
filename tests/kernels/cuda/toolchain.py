"""Transpile a `cupyx.jit` kernel to C++, and compile it to PTX or a CPU library, without a GPU."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

EMULATOR_HEADER = Path(__file__).with_name("emulator.h")


class KernelSource(NamedTuple):
    name: str
    code: str
    argument_types: tuple
    compiler_options: tuple


def require_tool(is_available, description):
    """Unless `is_available`, skip the test, or fail it if XPCLUSTER_REQUIRE_DEPENDENCIES is set."""
    if not is_available:
        (pytest.fail if os.environ.get("XPCLUSTER_REQUIRE_DEPENDENCIES") else pytest.skip)(
            f"checking the CUDA kernels needs {description}"
        )


@cache
def transpile_kernel(kernel, argument_types):
    """Return the C++ source that CuPy generates for `argument_types`, (dtype, is_array) pairs."""
    from xpcluster.kernels.cuda import compiler

    result, c_types = compiler.transpile_kernel(kernel, argument_types)
    return KernelSource(result.func_name, result.code, c_types, result.options)


def has_nvrtc():
    try:
        from cupy.cuda import nvrtc

        return bool(nvrtc.getVersion())
    except (ImportError, RuntimeError, OSError):
        return False


def compile_for_gpu(sources, architecture):
    """Compile with NVRTC, using CuPy's options and headers. Return the PTX and the ptxas log."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy._core import core
    from cupy.cuda import nvrtc

    headers = "".join(f"#include <{name}>\n" for name in core._cupy_header_list)
    cupy_include = Path(core._get_header_dir_path())
    cccl_includes = (cupy_include / "cupy/_cccl" / name for name in ("cub", "thrust", "libcudacxx"))
    include_paths = [cupy_include, *cccl_includes, find_nvidia_header_directory("cudart")]
    # Parsing the headers dominates the compile time, so all kernels go into one program.
    code = '#include "cupy/float16.cuh"\n'
    for index, source in enumerate(sources):
        body = source.code.replace(f" {source.name}(", f" {source.name}_{index}(")
        code += f"namespace variant_{index} {{ {re.sub('#include.*', '', body)} }}\n"
    options = [*sources[0].compiler_options, "-ftz=true", *(f"-I{path}" for path in include_paths)]
    options += ["--device-as-default-execution-space", f"-arch={architecture}", "-Xptxas=-v"]
    program = nvrtc.createProgram(headers + code, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


@cache
def compile_for_cpu(source):
    """Compile a kernel with emulator.h, and load it as a library that exports `run_grid`."""
    code = re.sub(r"#include.*|#pragma.*", "", source.code)
    code = re.sub(r"extern .*__shared__ (\w+) (\w+)\[\]", r"\1* \2 = (\1*)dynamic_shared", code)
    call_args = ", ".join(
        f"*({c_type}*)arguments[{i}]" for i, c_type in enumerate(source.argument_types)
    )
    code = EMULATOR_HEADER.read_text() + code.replace("__shared__", "static")
    code += f"\nstatic void call_kernel() {{ {source.name}({call_args}); }}\n"
    library_path = (
        _create_cache_directory() / f"{hashlib.sha256(code.encode()).hexdigest()[:20]}.so"
    )
    if not library_path.exists():
        temporary_path = library_path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++17", "-O1", "-fwrapv", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run([*command, "-o", temporary_path], input=code, text=True, check=True)
        temporary_path.replace(library_path)
    return ctypes.CDLL(str(library_path))


def _create_cache_directory():
    directory = EMULATOR_HEADER.parent / "__pycache__" / "emulated"
    directory.mkdir(parents=True, exist_ok=True)
    return directory
