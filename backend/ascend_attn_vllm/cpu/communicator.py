"""Collectives that vLLM's CPU build lacks, for data-parallel experts and context parallelism."""

from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class UnevenCommunicator(CpuCommunicator):
    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not isinstance(input_, torch.Tensor):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        sizes = sizes or [input_.shape[dim]] * self.world_size
        shape = list(input_.shape)
        shape[dim] = sum(sizes)
        whole = input_.new_zeros(shape)
        whole.split(sizes, dim)[self.rank_in_group].copy_(input_)
        return self.all_reduce(whole)

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self.reduce_scatterv(input_, dim).contiguous()

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        shares = sizes or input_.shape[dim] // self.world_size
        return self.all_reduce(input_.clone()).split(shares, dim)[self.rank_in_group]
