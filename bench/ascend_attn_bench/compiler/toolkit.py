"""What the compiler needs of CANN, and how to make it print its scheduled program."""

import platform
import re
from pathlib import Path

CANN_VERSION = "9.3.0"  # the one that vllm-ascend 0.35 ships
# The program is printed once it is scheduled, synchronised and placed in memory, but before it
# is lowered to library calls. At that point every chip's pipeline uses the same structured form.
PRINT_FLAGS = (
    "--mlir-print-ir-before=convert-hivm-to-std",
    "--mlir-print-op-generic",
    "--mlir-print-local-scope",
    "--mlir-disable-threading",
)
PRINTED_MODULE = re.compile(r'^"builtin.module".*?^}\)[^\n]*', re.MULTILINE | re.DOTALL)


def create_toolkit(directory: Path, code_generator: Path) -> None:
    """Create a stub of CANN in `directory`, for ASCEND_HOME_PATH.

    It holds the version, by which Triton selects compiler flags, and a `bin` directory for PATH.
    There, the executable `code_generator` replaces the two closed tools that turn hivmc's LLVM IR
    into a binary.
    """
    version_file = directory / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"
    version_file.parent.mkdir()
    version_file.write_text(f"version={CANN_VERSION}\n")
    (directory / "bin").mkdir()
    for name in ("bisheng", "ld.lld"):
        (directory / "bin" / name).symlink_to(code_generator)
