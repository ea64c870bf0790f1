"""Registers the NPU with PyTorch, and provides `torch.npu`."""

import os
import sys
import time
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ascend_attn_bench.benchmark.host import stand_in
from tests.backend.ascend.host_setup import MEMORY_BYTES
from tests.virtual_npu import stream
from tests.virtual_npu.operators import register_operators
from tests.virtual_npu.runtime import load_runtime


class Event(stand_in.Event):
    """Its times are those of the simulation, and say nothing about a chip."""

    def record(self, *_):
        self.seconds = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.seconds - self.seconds)


class ImportHooks:
    """Prepares for a package when it is first imported. Most processes import only some."""

    def find_spec(self, name, path=None, target=None):
        if name == "vllm_ascend" and "acl" not in sys.modules:
            stand_in.add_vllm_ascend_imports()


def register_device():
    core_count = int(os.environ["VIRTUAL_NPU_CORES"])
    device_count = int(os.environ.get("VIRTUAL_NPU_COUNT", "1"))
    properties = SimpleNamespace(
        cube_core_num=core_count, vector_core_num=2 * core_count, total_memory=MEMORY_BYTES
    )
    api = stand_in.create_npu_api() | {
        "NPUGraph": stream.NPUGraph,
        "is_current_stream_capturing": stream.is_capturing,
        "synchronize": stream.synchronize,
        "Event": Event,
        "get_device_name": lambda *_: os.environ["VIRTUAL_NPU_ARCH"],
        "get_device_properties": lambda *_: properties,
        "device_count": lambda: device_count,
        "is_available": lambda: device_count > 0,
        "is_initialized": lambda: True,
        "_is_in_bad_fork": lambda: False,
        "_lazy_init": stand_in.nothing,
        "manual_seed_all": stand_in.nothing,
    }
    stand_in.add_module("torch_npu", __version__=torch.__version__, _autoload=stand_in.nothing)
    _setup_privateuseone_for_python_backend("npu", stand_in.add_module("torch_npu.npu", **api))
    stand_in.add_module("torch_npu._C", _npu_getCurrentRawStreamNoWait=lambda device: 1)
    stand_in.add_module("torch_npu._C._distributed_c10d")
    register_operators()
    load_runtime()
    sys.meta_path.insert(0, ImportHooks())

    from tests.virtual_npu.compiler import patch_compiler

    patch_compiler()
