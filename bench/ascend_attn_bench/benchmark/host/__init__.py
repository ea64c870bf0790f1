"""Host time per step and per layer, beside vllm-ascend's own attention.

Both backends run their real Python over a stand-in for torch-npu, in a process of its own. What
is native code is left out on both sides: Triton's launcher, and CANN's operator and graph calls.
Triton's Python for each launch counts as ours.
"""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

Samples = tuple[str, str, list[float]]  # workload, implementation, microseconds of CPU time


def measure() -> list[Samples]:
    for package in ("vllm", "vllm_ascend"):
        if find_spec(package) is None:
            raise ImportError(f"{package} is not installed")
    with tempfile.TemporaryDirectory() as folder:  # vllm-ascend writes under the working folder
        result = Path(folder, "samples.json")
        child = subprocess.run(
            [sys.executable, "-m", __name__, result], cwd=folder, capture_output=True, text=True
        )
        if child.returncode:
            raise RuntimeError(f"the host benchmark failed:\n{child.stderr[-2000:]}")
        return [tuple(row) for row in json.loads(result.read_text())]
