"""Which device the kernels run on. Imported before Triton, which reads its mode on import."""

import functools
import importlib.util
import os

import torch


@functools.cache
def device_type() -> str:
    """One of "npu", "cuda" and "cpu", where the kernels run in Triton's interpreter."""
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        return "cpu"
    if importlib.util.find_spec("torch_npu") is not None:
        importlib.import_module("torch_npu")
        if not torch.get_device_module("npu").is_available():
            raise RuntimeError(
                "torch-npu is installed but no NPU answers. Run `ascend-attn doctor`, "
                "or set TRITON_INTERPRET=1 to run the kernels on the CPU."
            )
        return "npu"
    return "cuda" if torch.cuda.is_available() else "cpu"


def upstream_triton() -> bool:
    """Whether the kernels are compiled for a GPU, which is a test device."""
    return device_type() == "cuda"


if device_type() == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")
