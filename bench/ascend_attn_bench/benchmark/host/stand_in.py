"""Just enough of torch-npu for vllm-ascend's own Python to run on a CPU.

Streams and events do nothing, graphs record and replay, and a CANN operator raises until someone
supplies it. Nothing can be undone, so this belongs in a process of its own.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # keeps a real torch-npu out
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns off a Triton that has no driver
    "VLLM_PLUGINS": "ascend,ascend_model,ascend_kv_connector,ascend_attn",  # the rest need HCCL
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

_IMPORTED_BUT_UNUSED = (
    "torch_npu._inductor",
    "torch_npu.profiler",
    "torch_npu.op_plugin",
    "torch_npu.op_plugin.atb",
    "acl",
    "acl.rt",
    "fla_npu",
    "fla_npu.ops",
    "fla_npu.ops.ascendc",
    "torchvision",
    "torchvision.transforms",
    "torchvision.transforms.v2",
)
_INERT = (
    "set_device",
    "set_stream",
    "set_compile_mode",
    "set_deterministic_level",
    "synchronize",
    "empty_cache",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
)


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Inert:
    __init__ = record = wait = reset = synchronize = wait_stream = wait_event = nothing


class Stream(_Inert):
    pass


class Event(_Inert):
    pass


class _Absent:
    """An operator, or a namespace of operators, that can be imported but not called."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Absent(f"{self._name}.{name}"))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the stand-in for torch-npu has no {self._name}")


def install() -> None:
    """Call this before anything imports torch, Triton or vLLM."""
    os.environ.update(ENVIRONMENT)

    import torch

    add_module("torch_npu", __version__=torch.__version__)
    add_module("torch_npu._C")
    vars(torch)["npu"] = sys.modules["torch.npu"] = add_module("torch_npu.npu", **create_npu_api())
    add_vllm_ascend_imports()


def add_vllm_ascend_imports() -> None:
    """Add the modules of CANN and torch-npu that vllm-ascend imports but does not call."""
    import torch
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # transformers remembers the true answer
    for name in _IMPORTED_BUT_UNUSED:
        add_module(name)
    add_module("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=nothing)
    sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]  # as in an Ascend build
    vars(torch.distributed)["is_hccl_available"] = lambda: True


def adapt_vllm() -> None:
    """Call this after `install`: it imports vLLM, and has it make its tensors on the CPU."""
    _activate_triton_driver()
    from vllm_ascend import logger
    from vllm_ascend.platform import NPUPlatform

    logger._LOG_DIR = "."  # and not under the home folder
    NPUPlatform.device_type = "cpu"
    NPUPlatform.__getattr__ = lambda platform, name: vars(sys.modules["torch.npu"]).get(name)
    inspect_models_in_process()


def _activate_triton_driver() -> None:
    """Where CANN is installed, Triton would start its own driver, over the missing torch-npu."""
    import triton
    from triton.backends.compiler import GPUTarget

    def get_chip() -> Any:
        from ascend_attn.chips import current_chip  # a front-end process never imports the kernels

        return current_chip()

    def get_device_properties(device: object) -> dict[str, int]:
        return {"num_aicore": get_chip().cores, "num_vectorcore": get_chip().vector_cores}

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("npu", get_chip().arch, 0),
        utils=SimpleNamespace(get_device_properties=get_device_properties),
    )
    triton.runtime.driver.set_active(driver)


def inspect_models_in_process() -> None:
    """vLLM would inspect a model's class in a fresh process, which lacks this one's stubs."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()


def ignore_pinned_memory() -> None:
    import torch

    def drop_pin_memory(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, pin_memory=False, **kwargs: function(*args, **kwargs)

    _wrap_tensor_factories(drop_pin_memory)
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]


def _wrap_tensor_factories(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    import torch
    from torch.utils._device import _device_constructors

    _device_constructors()  # `with torch.device(...)` caches the originals, which it must recognise
    for name in ["tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like"]:
        setattr(torch, name, wrap(getattr(torch, name)))
    for name in ("to", "new_empty"):
        setattr(torch.Tensor, name, wrap(getattr(torch.Tensor, name)))


def put_npu_tensors_on(device: str) -> None:
    import torch

    def moved(value: Any) -> Any:
        return device if isinstance(value, str) and value.startswith("npu") else value

    def redirected(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if type(kwargs.get("device")) is int:
                kwargs["device"] = device
            return function(*map(moved, args), **{k: moved(v) for k, v in kwargs.items()})

        return call

    ignore_pinned_memory()
    _wrap_tensor_factories(redirected)
    torch.Tensor.npu = lambda tensor, *_, **__: tensor  # type: ignore[attr-defined]

    register = torch.library.Library.impl

    def register_for_cpu(
        library: Any, name: Any, kernel: Any, dispatch_key: str = "", **options: Any
    ) -> None:
        if dispatch_key != "NPU":  # those replace PyTorch's own operators
            register(library, name, kernel, dispatch_key.replace("PrivateUse1", "CPU"), **options)

    torch.library.Library.impl = register_for_cpu  # type: ignore[method-assign, assignment]


def make_groups_of(backend: str) -> None:
    """In place of HCCL."""
    import torch.distributed as distributed
    import torch_npu

    def redirected(create: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, pg_options: Any = None, device_id: Any = None, **kwargs: Any) -> Any:
            return create(*args, **kwargs | {"backend": backend})

        return call

    for name in ("new_group", "init_process_group"):
        setattr(distributed, name, redirected(getattr(distributed.distributed_c10d, name)))
    torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options = SimpleNamespace


def create_npu_api() -> dict[str, Any]:
    """The attributes of `torch.npu`."""
    from ascend_attn_vllm.cpu.graph import Graph, capture

    stream = Stream()
    return {
        **dict.fromkeys(_INERT, nothing),
        "Stream": Stream,
        "Event": Event,
        "ExternalEvent": Event,
        "NPUGraph": Graph,
        "graph": capture,
        "is_current_stream_capturing": lambda: Graph.capturing,
        "current_stream": lambda *_: stream,
        "default_stream": lambda *_: stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "Ascend910B3",
        "get_soc_version": lambda: 223,
        "config": SimpleNamespace(),
    }


def add_module(name: str, **attributes: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(
        attributes,
        __spec__=ModuleSpec(name, None),
        __path__=[],
        __getattr__=_Absent(name).__getattr__,
    )
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module
