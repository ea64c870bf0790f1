"""torch-npu's real operator schemas and graph code, over operators that run on the CPU.

The wheel is unpacked into a temporary folder, where nothing imports it by accident. Its schemas
are read from its libraries, and its Python for graph capture and update runs unchanged.
"""

import copy
import importlib
import itertools
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch

from ascend_attn import reference

STOCK_FIA = "npu_fused_infer_attention_score"
FIA = f"{STOCK_FIA}_v2"
CPP_TYPES = {
    "const at::Tensor&": "Tensor {}",
    "at::Tensor&": "Tensor(a!) {}",
    "int64_t": "int {}",
    "double": "float {}",
    "const c10::optional<at::Tensor>&": "Tensor? {}=None",
}


def unpack(folder):
    export = ["uv", "export", "--frozen", "--only-group", "torch-npu"]
    pinned = subprocess.check_output(export, cwd=Path(__file__).parent)  # with its hashes
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", folder, "-r", "-"], input=pinned, check=True)
    return folder / "torch_npu"


def schemas(package):
    library = (package / "lib/libtorch_npu.so").read_bytes()
    names = FIA, f"{FIA}.out", f"_{FIA}_get_max_workspace", f"_{FIA}_infer_output"
    for name in (*names, "npu_scatter_pa_kv_cache", STOCK_FIA):
        found = re.findall(rf"{re.escape(name)}\(Tensor [^\0]*".encode(), library)
        yield next(text for text in found if b" -> " in text).decode()  # not a Python signature
    # This one is not whole in any library, so its C++ declaration stands in.
    header = package / "include/third_party/op-plugin/op_plugin/include/AtbOpsInterface.h"
    declared = re.search(r"void _npu_paged_attention\((.*)\);", header.read_text())[1]
    parameters = re.findall(r"(\S.*?) ?(\w+)(?:, |$)", declared)
    listed = ", ".join(CPP_TYPES[kind].format(name) for kind, name in parameters)
    yield f"_npu_paged_attention({listed}) -> ()"


class Graph:
    """Stands in for the C++ graph. A replay waits at each task for its update."""

    capturing = None

    def capture_begin(self, **_):
        Graph.capturing, self.tasks, self.replays = self, [], 0

    def capture_end(self):
        Graph.capturing = None

    def replay(self):
        mode = self.graph_dispatch_mode
        records = mode.graph_dispatch_records
        if records:  # each runs when the update that follows gives it its new lengths
            mode.update_stream.wait_stream.assert_called_once()
            mode.update_stream.reset_mock()
        for record in records:
            assert record.event.record.call_count == self.replays, "one update after each replay"
        self.replays += 1
        for task in [] if records else self.tasks:
            task()


def launched(kernel):
    def launch(*args, **kwargs):
        task = partial(kernel, *args, **kwargs)
        Graph.capturing.tasks.append(task) if Graph.capturing else task()

    return launch


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def fused_attention(query, key, value, *, out, input_layout, sparse_mode=0, **given):
    """What the operator is documented to compute, for the TND layout."""
    assert input_layout == "TND" and given["num_query_heads"] == query.shape[1]
    if sparse_mode:
        assert torch.equal(given["atten_mask"], torch.ones(2048, 2048).triu(1).to(torch.int8))
    else:
        assert "atten_mask" not in given
    common = dict(
        cu_seqlens_q=int32([0, *given["actual_seq_qlen"]]),
        softmax_scale=given["softmax_scale"],
        causal=sparse_mode == 3,
        out=out[0],
    )
    paging = dict(seqused_k=int32(given["actual_seq_kvlen"]), block_table=given.get("block_table"))
    if "query_rope" in given:
        assert key is value or key.data_ptr() == value.data_ptr()
        caches = key.transpose(1, 2), given["key_rope"].transpose(1, 2)
        return reference.mla_attention(query, given["query_rope"], *caches, **common, **paging)
    if sparse_mode == 4:
        common["window_size"] = given["pre_tokens"], given["next_tokens"]
    if "learnable_sink" in given:
        common["sinks"] = given["learnable_sink"].float()
    if "block_table" not in given:
        offsets = int32([0, *given["actual_seq_kvlen"]])
        return reference.varlen_attention(query, key, value, cu_seqlens_k=offsets, **common)
    assert key.shape[1] == given["block_size"]
    caches = (cache.unflatten(2, (given["num_key_value_heads"], -1)) for cache in (key, value))
    return reference.paged_attention(query, *caches, **common, **paging)


def outputs(query, value, *, num_key_value_heads, block_table=None, query_rope=None, **_):
    flat = block_table is not None and query_rope is None
    dim = value.shape[-1] // (num_key_value_heads if flat else 1)
    return query.new_full((*query.shape[:2], dim), torch.nan), query.new_empty(0)


def fused_attention_out(*args, out, **given):
    launched(fused_attention)(*args, out=out, **given)
    return tuple(out)


def fused_attention_default(query, key, value, **given):
    return fused_attention_out(query, key, value, out=outputs(query, value, **given), **given)


@launched
def paged_attention(query, key, value, kv_heads, heads, scale, table, lengths, out):
    assert (kv_heads, heads) == (key.shape[2], query.shape[1])
    indices = dict(cu_seqlens_q=int32(range(len(query) + 1)), seqused_k=lengths, block_table=table)
    reference.paged_attention(query, key, value, softmax_scale=scale, out=out, **indices)


@launched
def scatter(*tensors, cache_mode):
    assert cache_mode == "Norm"
    reference.reshape_and_cache(*tensors)


def stock_fused_attention(*tensors, num_heads, scale, **given):
    """The older operator, which stock calls for prompts, differs in its names."""
    given["actual_seq_qlen"] = given.pop("actual_seq_lengths")
    given["actual_seq_kvlen"] = given.pop("actual_seq_lengths_kv")
    return fused_attention_default(
        *tensors, num_query_heads=num_heads, softmax_scale=scale, **given
    )


KERNELS = {
    STOCK_FIA: stock_fused_attention,
    FIA: fused_attention_default,
    f"{FIA}.out": fused_attention_out,
    f"_{FIA}_get_max_workspace": lambda *_, **__: torch.empty(0),
    f"_{FIA}_infer_output": outputs,
    "npu_scatter_pa_kv_cache": scatter,
    "_npu_paged_attention": paged_attention,
}
_namespaces = (f"torch_npu_wheel_{number}" for number in itertools.count())


@contextmanager
def installed(package):
    """Yield the stand-in for `torch.npu`, with `torch_npu` importable meanwhile."""
    namespace = next(_namespaces)
    library = torch.library.Library(namespace, "DEF")
    for schema in schemas(package):
        name = schema.partition("(")[0]
        library.define(schema)
        library.impl(name, KERNELS[name], "CPU")

    modules = {name: ModuleType(name) for name in ("torch_npu", "torch_npu.npu")}
    root, npu = modules.values()
    npu.__path__ = [str(package / "npu")]
    for name in ("_C", "utils._error_code", "_compiler._config", "npu.utils"):
        modules[f"torch_npu.{name}"] = MagicMock(_NPUGraph=Graph, _NPUStreamBase=None)
    modules["torch_npu.npu._npugraph_handlers._fa3_graph_handler"] = MagicMock()
    modules["torch_npu._compiler._config"].force_npugraph_gc = False
    runtime = MagicMock(ExternalEvent=MagicMock)
    runtime.Stream.side_effect = MagicMock
    root._C, root.npu = modules["torch_npu._C"], runtime
    for name in KERNELS:
        setattr(root, name, getattr(getattr(torch.ops, namespace), name.partition(".")[0]))

    with ExitStack() as stack:
        sys.modules.update(modules)
        stack.callback(_forget_torch_npu)
        stack.enter_context(patch.object(torch, "npu", runtime, create=True))
        stack.enter_context(patch("torch._logging.getArtifactLogger"))
        graphs = importlib.import_module("torch_npu.npu.graphs")
        # It keeps a device's tensors by reference and copies the host's. Here all are the former.
        handlers = sys.modules["torch_npu.npu._npugraph_handlers.npugraph_handler"]
        graphs.deepcopy = handlers.deepcopy = copy.copy
        runtime.NPUGraph, runtime.graph = graphs.NPUGraph, graphs.graph
        yield runtime


def _forget_torch_npu():
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
        del sys.modules[name]
