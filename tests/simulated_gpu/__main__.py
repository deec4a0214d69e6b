"""Run a command on this machine's GPUs, or on simulated ones if it has none: python tests/simulated_gpu COMMAND...

The Python that runs this needs a CUDA build of torch and the `test-gpu` extra, and building needs g++.
These variables shape the simulation:

    SIMULATED_GPUS=4            how many there are. If this is set, real GPUs are not used
    SIMULATED_GPU_MB=4096       the memory that each process finds on each
    SIMULATED_QUEUE_DEPTH=1024  how many launches a stream takes before the next one blocks
    SIMULATED_MIG=1             NVML counts them all, but CUDA sees one MIG instance
    SIMULATED_BROKEN_LINK=01    NCCL hangs between these two GPUs, unless NCCL_P2P_DISABLE=1
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("purelib"))
BUILD = Path(sys.prefix) / "simulated-gpu"
DRIVER, OPERATORS = BUILD / "libcuda.so.1", BUILD / "operators.so"
INCLUDES = [*sorted(PACKAGES.glob("nvidia/*/include")), PACKAGES / "torch/include"]
# nccl.h includes CUDA's small float types, which it does not use, and which need headers that torch does not bring.
SKIPPED_HEADERS = ["-D__CUDA_FP16_H__", "-D__CUDA_BF16_H__", "-D__CUDA_FP8_H__"]


def has_real_gpus():
    return subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode == 0


def start_compiler(library, sources, *flags):
    inputs = [*(SOURCES / source for source in sources), *SOURCES.glob("*.h"), PACKAGES / "torch/version.py"]
    if library.exists() and library.stat().st_mtime > max(path.stat().st_mtime for path in inputs):
        return None
    command = ["g++", "-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-o", library]
    return subprocess.Popen([*command, *(f"-isystem{path}" for path in INCLUDES), *inputs[: len(sources)], *flags])


def build():
    if not all(any((path / name).exists() for path in INCLUDES) for name in ("crt", "nccl.h")):
        sys.exit(f"{sys.executable} lacks a CUDA build of torch, or its headers. `make test-gpu` installs both.")
    BUILD.mkdir(exist_ok=True)
    parts = ["runtime.cpp", "streams.cpp", "nccl.cpp", "nvml.cpp"]
    torch_libraries = [f"-L{PACKAGES}/torch/lib", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
    compilers = [
        start_compiler(DRIVER, parts, *SKIPPED_HEADERS, f"-Wl,-soname,{DRIVER.name}"),
        start_compiler(OPERATORS, ["operators.cpp"], *torch_libraries),
    ]
    if any([compiler.wait() for compiler in compilers if compiler]):  # noqa: C419  (wait for both)
        sys.exit("The simulated GPU could not be built.")
    if not (nvml := BUILD / "libnvidia-ml.so.1").exists():
        nvml.symlink_to(DRIVER.name)


def prepended(variable, path):
    return {variable: os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))}


def main(command):
    if not command:
        sys.exit(__doc__)
    if "SIMULATED_GPUS" not in os.environ and has_real_gpus():
        os.execvp(command[0], command)
    build()
    print("On simulated GPUs.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="simulated-gpu-") as folder:
        env = os.environ | {"SIMULATED_GPU_FOLDER": folder, "SIMULATED_GPU_OPERATORS": str(OPERATORS)}
        env |= prepended("LD_PRELOAD", DRIVER) | prepended("LD_LIBRARY_PATH", BUILD) | prepended("PYTHONPATH", SOURCES)
        return subprocess.run(command, env=env).returncode


sys.exit(main(sys.argv[1:]))
