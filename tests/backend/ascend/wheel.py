"""Loads the pure-Python parts of the real torch-npu wheel over the stub.

These are npugraph_ex, the operator schemas and their meta kernels. Only the CPU kernels are ours.
"""

import importlib
import inspect
import re
import runpy
import sys
from functools import partial
from types import ModuleType
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

SCHEMA = re.compile(rb"\0(((\w+)(?:\.\w+)?)\([^\0]*\) -> [^\0]+)")
# The fusion passes call these to trace their patterns, but no tested model does.
TRACED_ONLY = (
    "npu_quantize",
    "npu_add_rms_norm_quant",
    "npu_dynamic_mx_quant",
    "npu_add_rms_norm_dynamic_mx_quant",
    "npu_rms_norm_dynamic_mx_quant",
)
_libraries = []  # a library's registrations end when it is collected


def register_operators(package, kernels):
    """Define `torch.ops.npu` as the wheel does, with the CPU `kernels` given by operator name."""
    import torch_npu

    meta_file = package / "op_plugin/meta/_meta_registrations.py"
    schemas = _read_schemas(package, meta_file)
    library = torch.library.Library("npu", "FRAGMENT")
    for schema in schemas.values():
        library.define(schema)
    for name, kernel in kernels.items():
        operator = getattr(torch.ops.npu, name)
        library.impl(name, bind_schema(operator.default._schema, kernel), "CPU")
        setattr(torch_npu, name, operator)
    for name in schemas.keys() & TRACED_ONLY:
        operator = getattr(torch.ops.npu, name)
        library.impl(name, partial(_return_zeros, operator), "CPU")
        setattr(torch_npu, name, operator)

    _add_stub("torch_npu.utils._error_code", ErrCode=mock.Mock(), ops_error=str, graph_error=str)
    _add_stub("torch_npu.npu._backends", get_soc_version=torch.npu.get_soc_version)
    torch.npu.utils = _add_stub(
        "torch_npu.npu.utils",
        get_cann_version=lambda *_, **__: "9.3.0",
        _is_gte_cann_version=lambda *_, **__: True,
    )
    meta_globals = runpy.run_path(str(meta_file))
    meta_globals["m_aten"]._destroy()  # the NPU's overrides of PyTorch's own meta kernels
    _libraries.extend([library, meta_globals["m"]])


def bind_schema(schema, kernel):
    """Call `kernel` with the arguments that it names. Any other must have its default value."""
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    parameters = inspect.signature(kernel).parameters

    def call_kernel(*args, **kwargs):
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        for name in arguments.keys() - parameters:
            value = arguments[name]
            assert not torch.is_tensor(value) and value == defaults[name], (
                f"the stub of {schema.name} does not implement {name}={value}"
            )
        return kernel(**{name: arguments[name] for name in parameters if name in arguments})

    return call_kernel


def import_npugraph_ex(package):
    """torch-npu makes this subpackage importable by its bare name."""
    torch.npu.Stream.stream_id = 0
    with mock.patch.object(sys, "path", [*sys.path, str(package / "dynamo")]):
        return importlib.import_module("npugraph_ex")


def record_compiled_operators():
    """Return a list that receives the operator names of each graph that npugraph_ex optimises."""
    from npugraph_ex.npu_fx_compiler import _NpuFxCompiler

    graphs, compile_graph = [], _NpuFxCompiler._gen_compiled_gm

    def record_graph(*args):
        compiled = compile_graph(*args)
        nodes = compiled.fx_graph.graph.nodes
        graphs.append([str(node.target) for node in nodes if node.op == "call_function"])
        return compiled

    _NpuFxCompiler._gen_compiled_gm = record_graph
    return graphs


def _read_schemas(package, meta_file):
    """By overload name. The library also has schemas of namespaces other than `npu`."""
    with_meta_kernel = set(re.findall(r'@impl\(m, "(\w+)', meta_file.read_text()))
    schemas = {}
    for match in SCHEMA.finditer((package / "lib/libtorch_npu.so").read_bytes()):
        schema, overload, name = (group.decode() for group in match.groups())
        if name in with_meta_kernel or name.startswith(("npu_", "_npu_")):
            schemas[overload] = schema
    return schemas


def _return_zeros(operator, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    outputs = operator(*args, **kwargs)
    return tree_map_only(torch.Tensor, partial(torch.zeros_like, device="cpu"), outputs)


def _add_stub(name, **attributes):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes)
    return module
