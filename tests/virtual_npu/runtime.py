"""The callbacks of the stub libascendcl. A launch's argument bytes go to the simulator."""

import ctypes
import json
import os
import re
import struct
from collections import Counter
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import partial
from pathlib import Path

from tests.virtual_npu import memory, stream

_FORMATS = {"ptr": "P", "i64": "q", "i32": "i", "float": "f"}
_DEBUG_POINTER = "P"  # the launcher appends it to the kernel's parameters

loaded_binaries = []
launch_counts = Counter()  # by kernel name: the calls of the launcher
run_counts = Counter()  # and the executions, replays included
workspace_sizes = []
program_edits = {}  # by kernel name: a function that changes its programs, to inject a fault
_workspaces = {}
_callbacks = []


def load_runtime():
    path = Path(os.environ["ASCEND_HOME_PATH"], "lib64/libascendcl.so")
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    for name, value in {
        "soc_name": ctypes.c_char_p(os.environb[b"VIRTUAL_NPU_ARCH"]),
        "load_binary": CFUNCTYPE(c_uint64, c_void_p, c_size_t)(_load_binary),
        "launch_kernel": CFUNCTYPE(c_int, c_uint64, c_uint32, c_void_p, c_size_t)(_launch_kernel),
        "allocate_workspace": CFUNCTYPE(c_void_p, c_uint64)(_allocate_workspace),
        "release_workspace": CFUNCTYPE(None, c_void_p)(_workspaces.pop),
    }.items():
        _callbacks.append(value)
        c_void_p.in_dll(library, name).value = ctypes.cast(value, c_void_p).value


def _load_binary(address, size):
    loaded_binaries.append(json.loads(ctypes.string_at(address, size)))
    return len(loaded_binaries)


def _allocate_workspace(size):
    workspace_sizes.append(size)
    storage = memory.allocate(size)
    _workspaces[storage.data_ptr()] = storage
    return storage.data_ptr()


def _launch_kernel(handle, block_count, address, size):
    binary = loaded_binaries[handle - 1]
    launch_counts[binary["name"]] += 1
    try:
        stream.submit_task(
            partial(_run_kernel, binary, block_count, ctypes.string_at(address, size))
        )
    except Exception as error:  # ctypes would only print it
        stream.defer_error(error)
    return 0


def _run_kernel(binary, block_count, argument_bytes):
    from ascend_attn.chips import CHIPS
    from ascend_attn_bench.simulator.device import Dispatch
    from ascend_attn_bench.simulator.run import simulate_dispatch

    layout = _get_argument_layout(binary)
    *values, _ = struct.unpack(layout + _DEBUG_POINTER, argument_bytes)
    values = [
        memory.resolve_address(value) if code == "P" and value else value
        for code, value in zip(layout, values, strict=True)
    ]
    # The compiler's own parameters come first, and the grid last.
    own_names = list(dict.fromkeys(re.findall(r"#hacc.arg_type<(\w+)>", binary["program"])))
    workspace = values[own_names.index("workspace")]
    named = [(f"argument {i}", value) for i, value in enumerate(values[len(own_names) : -3])]
    chip = CHIPS[os.environ["VIRTUAL_NPU_CHIP"]]
    program = program_edits.get(binary["name"], str)(binary["program"])
    dispatch = Dispatch(binary["name"], chip, program, named, values[-3:], block_count)
    run_counts[binary["name"]] += 1
    workspace_size = 0 if isinstance(workspace, int) else len(workspace)  # a null pointer is 0
    simulate_dispatch(dispatch, run_counts.total(), workspace_size)


def _get_argument_layout(binary):
    """The `struct` format of the parameters in the LLVM IR, on which all entries must agree."""
    (parameters,) = {re.search(r"\((.*)\)", line)[1] for line in binary["signatures"]}
    return "".join(_FORMATS[parameter.split()[0]] for parameter in parameters.split(", "))
