"""MLA under decode context parallelism, where each rank caches a shard of every sequence.

Our mask knows the shard, so drafts need no second pass over their new tokens, and graphs need no
lengths from the host. The exchanges between ranks stay vllm-ascend's.
"""

from typing import Any

import torch
from vllm_ascend.attention.context_parallel.mla_cp import (
    AscendMlaDCPImpl,
    AscendMlaDCPMetadataBuilder,
)
from vllm_ascend.attention.mla_v1 import AscendMLAImpl

from ascend_attn_vllm.ascend.mla import MlaBackend, MlaBuilder, MlaImpl, MlaStep
from ascend_attn_vllm.backend import refuse
from ascend_attn_vllm.step import Metadata


class ShardedMlaBuilder(MlaBuilder, AscendMlaDCPMetadataBuilder):
    stock = AscendMlaDCPMetadataBuilder

    def __init__(self, kv_cache_spec: Any, *args: Any, **kwargs: Any) -> None:
        if not kv_cache_spec.dcp_sharded:
            refuse(["an MLA draft with a whole cache under --decode-context-parallel-size"])
        super().__init__(kv_cache_spec, *args, **kwargs)

    def make_metadata(self, common: Any, **fields: Any) -> Metadata:
        if common.is_prefilling is None:  # as in a capture
            common.is_prefilling = torch.zeros(common.num_reqs, dtype=torch.bool)
        return super().make_metadata(common, **fields)


class ShardedMlaImpl(MlaImpl, AscendMlaDCPImpl):
    builder = ShardedMlaBuilder
    # Queries are gathered later, when they are no longer in FP8 with scales of this rank's own.
    reorg_decode_q = AscendMLAImpl.reorg_decode_q
    _decode_requires_current_kv = AscendMLAImpl._decode_requires_current_kv

    def _forward_decode(self, inputs: Any, block_size: int, step: MlaStep) -> torch.Tensor:
        q_nope, q_pe = AscendMlaDCPImpl.reorg_decode_q(self, *self._queries(inputs))
        caches = inputs.k_nope, inputs.k_pe
        latent, lse = self.attend_latent(q_nope, q_pe, *caches, step, self.layer_name)
        return self._v_up_proj_batch_major(self._merge_dcp_attention_output(latent, lse[..., None]))


class ShardedMlaBackend(MlaBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return ShardedMlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return ShardedMlaBuilder
