"""What vllm-ascend's engine needs on the virtual NPU, beyond the device itself."""

import os

import torch

from ascend_attn_bench.benchmark.host import stand_in
from tests.backend.ascend.host_setup import import_engine, report_free_memory
from tests.virtual_npu.vllm_kernels import interpret_vllm_kernels

A5_SOC_VERSION = 260


def prepare_host():
    """Call this before anything imports vLLM."""
    for name in ("VLLM_PLUGINS", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "VLLM_NO_USAGE_STATS"):
        os.environ[name] = stand_in.ENVIRONMENT[name]
    os.environ["HF_HUB_OFFLINE"] = "1"
    from vllm_ascend import _build_info

    if os.environ["VIRTUAL_NPU_CHIP"] == "A5":  # the installed package is built for A2
        _build_info.__device_type__ = "A5"
        torch.npu.get_soc_version = lambda: A5_SOC_VERSION
    report_free_memory()
    stand_in.ignore_pinned_memory()
    stand_in.make_groups_of("gloo")
    stand_in.inspect_models_in_process()
    interpret_vllm_kernels()
    import_engine()
