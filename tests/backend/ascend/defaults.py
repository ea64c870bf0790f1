"""An engine with vllm-ascend's default settings, which `Engine` turns off."""

import os

import torch

from tests.backend.ascend.engine import Engine

SOC_VERSIONS = {"A2": 223, "A3": 253, "A5": 260}
# vllm-ascend declares this schema in C++, which is not built here.
ADD_RMS_NORM_BIAS = (
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, float epsilon=1e-6)"
    " -> (Tensor, Tensor, Tensor)"
)


def install_runtime(package, family="A2"):
    """Give this process the operators and the compiler of a host with this family of chips."""
    from tests.backend.ascend import fused_operators, prolog, wheel

    Engine.dtype = torch.bfloat16  # the prolog and two of the fusion passes require it
    _select_family(family)
    _redirect_randn()
    wheel.register_operators(package, fused_operators.KERNELS | prolog.KERNELS)
    prolog.add_cann_package()
    _enable_strided_cache_reader()
    wheel.import_npugraph_ex(package)
    if family != "A5":
        _register_extension(fused_operators.add_rms_norm_bias)


def start_engine(model_directory, compilation_config=(), **options):
    unset = {"mode": None, "custom_ops": []}
    options = {"enforce_eager": False} | options
    return Engine(model_directory, unset | dict(compilation_config), **options)


def _select_family(family):
    from vllm_ascend import _build_info
    from vllm_ascend.device import device_config, hardware_profile

    _build_info.__device_type__ = family
    device_config.get_device_config.cache_clear()
    profile = hardware_profile.get_hardware_profile(device_config.get_ascend_device_type())
    hardware_profile._CURRENT_HARDWARE_PROFILE = profile
    torch.npu.get_soc_version = lambda: SOC_VERSIONS[family]
    if family == "A5":
        os.environ["ASCEND_ATTN_CHIP"] = family


def _redirect_randn():
    """The fusion passes make their example inputs with `torch.randn(device="npu")`."""
    randn = torch.randn
    torch.randn = lambda *sizes, device=None, **options: randn(*sizes, **options)


def _register_extension(kernel):
    from vllm_ascend import utils

    name = "_C_ascend::npu_add_rms_norm_bias"
    torch.library.define(name, ADD_RMS_NORM_BIAS)
    torch.library.impl(name, "CPU", kernel)
    torch.library.register_fake(name, kernel)
    utils._CUSTOM_OP_ENABLED = True
    torch.library.define("_C_ascend::device_print", "(str message) -> ()")
    torch.library.define("_C_ascend::device_print_tensor", "(Tensor tensor) -> ()")


def _enable_strided_cache_reader():
    """vllm-ascend's reader of the prolog's cache layout declines a device type other than "npu"."""
    import torch_npu
    from vllm_ascend.device.paged_mla_cache_read import try_load_strided_mla_cache as reader

    constants = tuple("cpu" if value == "npu" else value for value in reader.__code__.co_consts)
    reader.__code__ = reader.__code__.replace(co_consts=constants)
    torch_npu.get_npu_format = lambda tensor: 2  # ND
