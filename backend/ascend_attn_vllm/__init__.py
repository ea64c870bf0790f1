"""Entry points of the vLLM plugin.

vLLM only logs a plugin that fails to import, and would then serve with stock attention. So this
module imports nothing but the standard library, and `register` raises where start-up must stop.
"""

import os
import sys
from importlib.util import find_spec

from ascend_attn_vllm import quiet, selection

CPU_PLATFORM = "ascend_attn_vllm.cpu.platform.InterpreterPlatform"


def cpu_platform() -> str | None:
    """The platform plugin: without torch-npu, serve on the CPU through Triton's interpreter."""
    if "vllm_ascend" in sys.modules and find_spec("torch_npu") is None:
        # vLLM is about to fail on it, and would only log any other exception of ours.
        raise SystemExit(
            "vllm-ascend is installed without torch-npu, so vLLM cannot use it. To serve on the "
            f"CPU, set {selection.VARIABLE}=triton before importing torch or vLLM, and leave "
            "`ascend` out of VLLM_PLUGINS."
        )
    if not _wants_cpu():
        return None
    quiet.about_what_a_cpu_lacks()
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns off a Triton that has no driver
    os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")  # piecewise, with no compiler
    os.environ.setdefault("VLLM_DISABLE_SHARED_EXPERTS_STREAM", "1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    return CPU_PLATFORM


def register() -> None:
    """The general plugin, which runs in every vLLM process."""
    if not selection.selected():
        return
    selection.require_series("vllm")
    selection.forward_to_ray()
    stock_prefill = selection.stock_prefill()

    from vllm.platforms import current_platform

    platform = type(current_platform)
    if current_platform.device_name == "npu":
        from ascend_attn_vllm.ascend import install

        install()
    elif f"{platform.__module__}.{platform.__name__}" != CPU_PLATFORM:
        raise RuntimeError(
            f"{selection.VARIABLE} is set, but vLLM runs on {platform.__name__}. On an NPU, "
            "install vllm-ascend and list `ascend` in VLLM_PLUGINS if you set that. On a CPU, "
            f"unset VLLM_TARGET_DEVICE, and set {selection.VARIABLE} before importing vLLM. "
            f"To use stock attention, unset {selection.VARIABLE}."
        )
    elif stock_prefill:
        raise RuntimeError(f"{selection.PREFILL}=stock needs CANN, and so an NPU: unset it here")


def hide_vllm_ascend() -> None:
    """Keep vLLM from loading a vllm-ascend that has no torch-npu to run on.

    It would claim the platform all the same. vLLM reads VLLM_PLUGINS before it calls any plugin,
    so this runs earlier, when torch loads its device extensions.
    """
    if not _wants_cpu() or "VLLM_PLUGINS" in os.environ or find_spec("vllm_ascend") is None:
        return
    os.environ["VLLM_PLUGINS"] = ",".join(selection.plugins_other_than("vllm_ascend"))


def _wants_cpu() -> bool:
    # A mistyped value counts too: vLLM must get as far as `register`, which explains it.
    return bool(selection.requested()) and find_spec("torch_npu") is None
