#!/usr/bin/env -S python3 -IS
"""A stub of CANN's `bisheng` and `ld.lld`, which turn hivmc's LLVM IR into binaries.

A device object gets the signatures of the IR's entry functions. The host library gets the IR's
functions that return a constant, from which Triton reads the size of the workspace.
"""

import re
import subprocess
import sys
from pathlib import Path

ENTRY = re.compile(r"^define dso_local void @.*", re.MULTILINE)
CONSTANT_FUNCTION = re.compile(
    r"^define .*@(\w+_infer_\w+)\(\).*\n\s*ret i\d+ (-?\d+)", re.MULTILINE
)


def main(arguments):
    if arguments == ["-print-targets"]:
        print("hiipu64")
        return
    index = arguments.index("-o")
    output_path, others = Path(arguments[index + 1]), arguments[:index] + arguments[index + 2 :]
    source = "\n".join(Path(name).read_text() for name in others if name.endswith((".ll", ".o")))
    if output_path.suffix == ".so":
        functions = dict(CONSTANT_FUNCTION.findall(source))
        code = "".join(f"long {name}() {{ return {value}; }}" for name, value in functions.items())
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", output_path]
        subprocess.run(command, input=code, text=True, check=True)
    else:
        output_path.write_text("\n".join(ENTRY.findall(source)))


if __name__ == "__main__":
    main(sys.argv[1:])
