"""Capture on the device at hand: an ACL graph, a CUDA graph, or the backend's CPU stand-in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ascend_attn_vllm.cpu.graph import Graph, capture


@contextmanager
def captured(device: str, updatable: bool = False) -> Iterator[Any]:
    """Yield a graph, which records the body of the `with` and can then `replay()` it.

    `updatable` lets an ACL graph rebind the host lengths of CANN's operators through `update()`.
    """
    if device == "npu":
        npu = torch.get_device_module("npu")
        graph = npu.NPUGraph()
        context = npu.graph(graph, auto_dispatch_capture=updatable)
    elif device == "cuda":
        graph = torch.cuda.CUDAGraph()
        context = torch.cuda.graph(graph)
    else:
        graph = Graph()
        context = capture(graph)
    with context:
        yield graph


def replay(graph: Any, host_lengths: dict[str, Any] | None) -> None:
    """Replay as vllm-ascend does: start the graph, and rebind each layer's lengths as it runs."""
    if host_lengths is None:
        graph.replay()
        return
    graph.graph_dispatch_mode.update_stream.wait_stream(
        torch.get_device_module("npu").current_stream()
    )
    graph.replay()
    graph.update(cpu_update_input=[host_lengths])
