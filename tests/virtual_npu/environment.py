"""The environment of a process that runs on the virtual NPU.

python -m tests.virtual_npu.environment CHIP COMMAND...
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from triton import knobs

from ascend_attn.chips import chip_named
from ascend_attn_bench.compiler.toolkit import create_toolkit

DIRECTORY = Path(__file__).parent


def build_toolkit():
    """Build the stub of CANN once for each version of its sources. Returns its directory."""
    sources = [*sorted((DIRECTORY / "cann").rglob("*.*")), DIRECTORY / "compiler.py"]
    contents = b"".join(path.read_bytes() for path in sources if path.suffix != ".pyc")
    directory = Path(knobs.cache.dir, f"virtual-npu-{hashlib.sha256(contents).hexdigest()[:16]}")
    library = directory / "lib64/libascendcl.so"
    with FileLock(f"{directory}.lock"):
        if not library.exists():
            shutil.rmtree(directory, ignore_errors=True)
            shutil.copytree(DIRECTORY / "cann", directory)
            create_toolkit(directory, directory / "bisheng.py")
            library.parent.mkdir()
            compiler = ["g++", "-shared", "-fPIC", "-xc++", "-o"]
            subprocess.run([*compiler, library.with_stem("libruntime"), os.devnull], check=True)
            soname = f"-Wl,-soname,{library.name}"
            subprocess.run([*compiler, library, directory / "ascendcl.cpp", soname], check=True)
    return directory


def get_environment(chip_name):
    """Variables for a child process, as after `source set_env.sh` on a host with this chip."""
    chip, toolkit = chip_named(chip_name), build_toolkit()
    python_path = [DIRECTORY / "site", DIRECTORY.parents[1], os.environ.get("PYTHONPATH")]
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {
        "ASCEND_HOME_PATH": str(toolkit),
        "PATH": f"{toolkit}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, python_path))),
        "TRITON_CACHE_DIR": str(toolkit / "cache"),  # its binaries are of no use to a real chip
        "VIRTUAL_NPU_ARCH": chip.arch,
        "VIRTUAL_NPU_CHIP": chip.name,
        "VIRTUAL_NPU_CORES": str(chip.cores),
    }


if __name__ == "__main__":
    os.execvpe(sys.argv[2], sys.argv[2:], get_environment(sys.argv[1]))
