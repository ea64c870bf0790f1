"""A stack of vLLM's attention layers on either backend, and the host's work for a decode step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from transformers import Qwen3Config
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_ascend.ascend_forward_context import _EXTRA_CTX
from vllm_ascend.attention.attention_v1 import AscendAttentionBackend, AscendAttentionState
from vllm_ascend.attention.utils import AscendCommonAttentionMetadata
from vllm_ascend.compilation.updatable_graph import ContextSource, UpdatableGraph

from ascend_attn_bench.benchmark.host.stand_in import nothing
from ascend_attn_vllm.ascend.attention import AscendBackend

HEADS, KV_HEADS, DIM, PAGE, CONTEXT = 32, 8, 128, 128, 2048
DTYPE = torch.bfloat16
CPU = torch.device("cpu")


class Model:
    backend: Any

    def __init__(self, layers: int) -> None:
        self.config = _config()
        self.names = [f"{type(self).__name__}{layers}.{index}.attn" for index in range(layers)]
        options = {"cache_config": self.config.cache_config, "attn_backend": self.backend}
        with set_current_vllm_config(self.config), set_default_torch_dtype(DTYPE):
            self.layers = [
                Attention(HEADS, DIM, DIM**-0.5, KV_HEADS, prefix=name, **options)
                for name in self.names
            ]
            spec = self.layers[0].get_kv_cache_config(self.config).spec
            self.builder = self.backend.get_builder_cls()(spec, self.names, self.config, CPU)
        self.cache = tuple(torch.empty(2, 1, PAGE, KV_HEADS, DIM, dtype=DTYPE))

    def eager_step(self, requests: int) -> Callable[[], object]:
        """The builder, and each layer's cache write and attention."""
        batch, passes = _decodes(requests), [self._forward(each, requests) for each in self.layers]

        def step() -> None:
            metadata = self.builder.build(0, batch)
            for forward in passes:
                forward(metadata)

        return step

    def _forward(self, layer: Any, requests: int) -> Callable[[Any], object]:
        q, out = torch.empty(2, requests, HEADS, DIM, dtype=DTYPE)
        k, v = torch.empty(2, requests, KV_HEADS, DIM, dtype=DTYPE)
        return lambda metadata: layer.impl.forward(layer, q, k, v, self.cache, metadata, out)


class OurModel(Model):
    backend = AscendBackend

    def graph_step(self, requests: int) -> Callable[[], object]:
        return functools.partial(self.builder.build, 0, _decodes(requests))


class StockModel(Model):
    backend = AscendAttentionBackend

    def graph_step(self, requests: int) -> Callable[[], object]:
        """The builder, and what `ModelAclGraphManager` does around a replay that has tasks."""
        batch, stream = _decodes(requests), torch_npu.npu.Stream()
        graph = self._capture(requests, self.builder.build(0, batch))

        def step() -> None:
            by_layer = dict.fromkeys(self.names, self.builder.build(0, batch))
            graph.update(stream, graph.resolve_tasks(ContextSource(by_layer)))

        return step

    def _capture(self, requests: int, metadata: Any) -> Any:
        graph = UpdatableGraph()
        with set_forward_context(metadata, self.config), torch_npu.npu.graph(graph):
            _EXTRA_CTX.capturing = True
            for layer in self.layers:
                self._forward(layer, requests)(metadata)
        if len(graph.tasks) != len(self.layers):
            raise RuntimeError(f"stock made {len(graph.tasks)} tasks for {len(self.layers)} layers")
        return graph


def eager_context() -> Any:
    return set_forward_context(None, _config())


@functools.cache
def _config() -> Any:
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": DIM}
    Qwen3Config(**sizes, architectures=["Qwen3ForCausalLM"], dtype=DTYPE).save_pretrained("model")
    arguments = EngineArgs("model", skip_tokenizer_init=True, max_num_seqs=256, max_model_len=4096)
    _drop_cann_operators()
    return arguments.create_engine_config()


def _drop_cann_operators() -> None:
    torch_npu.npu_scatter_pa_kv_cache = nothing
    torch_npu.npu_fused_infer_attention_score = _attention
    vars(_attention)["out"] = nothing
    torch_npu._npu_fused_infer_attention_score_get_max_workspace = lambda **_: torch.empty(0)


def _attention(query: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
    return torch.empty_like(query), None


def _decodes(requests: int) -> Any:
    offsets = torch.arange(requests + 1, dtype=torch.int32)
    lengths = torch.full((requests,), CONTEXT, dtype=torch.int32)
    return AscendCommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=lengths,
        seq_lens_cpu=lengths,
        num_reqs=requests,
        num_actual_tokens=requests,
        num_input_tokens=requests,
        max_query_len=1,
        max_seq_len=CONTEXT,
        block_table_tensor=torch.zeros(requests, CONTEXT // PAGE, dtype=torch.int32),
        slot_mapping=torch.zeros(requests, dtype=torch.int32),
        is_prefilling=torch.zeros(requests, dtype=torch.bool),
        attn_state=AscendAttentionState.DecodeOnly,
    )
