"""Makes triton-ascend's compiler add its scheduled program to each binary, for the simulator."""

import json
from pathlib import Path

from triton.backends.ascend import compiler
from triton.backends.ascend.backend_register import backend_strategy_registry

_run_compiler = compiler._run_vendor_npubin


def patch_compiler():
    compiler._run_vendor_npubin = _compile_with_program
    # npu_utils is built without libtorch_npu. ascendcl.cpp has the functions that need it.
    strategies = backend_strategy_registry._get_instance().strategies
    strategies["torch_npu"]["get_cc_cmd_npu_utils"] = list


def _compile_with_program(command, env, options, metadata, directory, binary_path, **keywords):
    from ascend_attn_bench.compiler.toolkit import PRINT_FLAGS, PRINTED_MODULE

    command = [*command, *PRINT_FLAGS]
    result = _run_compiler(command, env, options, metadata, directory, binary_path, **keywords)
    binary = {
        "name": metadata["kernel_name"],
        "signatures": Path(binary_path).read_text().splitlines(),  # from the stub of bisheng
        "program": PRINTED_MODULE.findall(result.stderr.decode())[-1],
    }
    Path(binary_path).write_text(json.dumps(binary))
    return result
