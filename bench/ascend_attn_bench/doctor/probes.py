"""Questions that need torch or vLLM, each asked in a process that may crash or hang."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from typing import NamedTuple

from ascend_attn_vllm.selection import VARIABLE

SECONDS = 300
_ANSWER = "ascend-attn answer: "


class Reply(NamedTuple):
    text: str  # the answer, or why there is none
    answered: bool = False


def ask(question: str, *words: str) -> Reply:
    """Run the function of this module named `question`, with the backend selected."""
    command = [sys.executable, "-c", f"from {__name__} import _reply; _reply()", question, *words]
    try:
        child = subprocess.run(
            command,
            env={**os.environ, VARIABLE: "triton"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Reply(f"no answer in {SECONDS} seconds")
    if _ANSWER in child.stdout:
        return Reply(child.stdout.partition(_ANSWER)[2].partition("\n")[0], child.returncode == 0)
    if child.returncode < 0:
        return Reply(f"the process crashed ({signal.strsignal(-child.returncode)})")
    return Reply(child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}")


def _reply() -> None:
    question, *words = sys.argv[1:]
    try:
        print(f"{_ANSWER}{globals()[question](*words)}", flush=True)
    except Exception as error:
        print(f"{_ANSWER}{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
        sys.exit(1)


def device() -> str:
    from ascend_attn.chips import current_chip
    from ascend_attn.runtime import device_type
    from ascend_attn.tiling import tuned

    chip = current_chip()
    tuned.in_use()  # raises if the file is damaged
    if device_type() == "npu":
        import triton

        target = triton.runtime.driver.active.get_current_target()  # builds Triton's launcher
        return f"{target.arch} with {chip.cores} AI cores, on the tiles of {chip.name}"
    kind = "a GPU" if device_type() == "cuda" else "the CPU (Triton interpreter)"
    return f"{kind}, planned for Ascend {chip.name}"


def backend() -> str:
    """What vLLM's selector gives an ordinary decoder layer."""
    import torch
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.selector import get_attn_backend

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # vllm-ascend writes under the working folder
        load_general_plugins()
        config = VllmConfig()
        if current_platform.device_name == "npu":
            from vllm_ascend.ascend_config import init_ascend_config

            init_ascend_config(config)  # its selector reads settings that a worker would have made
        with set_current_vllm_config(config):
            chosen = get_attn_backend(128, torch.bfloat16, "auto")
    return f"{chosen.__module__}.{chosen.__name__}"


def layers(chip: str, *words: str) -> str:
    from ascend_attn_bench.doctor.layers import sort_layers

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(ASCEND_ATTN_CHIP=chip, VLLM_CACHE_ROOT=folder)
        return json.dumps(sort_layers(list(words)))
