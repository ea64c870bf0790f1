"""Scratch memory: the ring of the pipelined schedule, then the results that wait for the join."""

import torch

from ascend_attn.arguments import FLOAT32, check_tensor
from ascend_attn.chips import current_chip
from ascend_attn.device.attend.pipelined.ring import Ring, slot_count
from ascend_attn.planning.constants import Constants
from ascend_attn.tiling.choice import schedule_for
from ascend_attn.tiling.pipelined import SLOT_BYTES

RESULT_BYTES = 56 << 20


def new_workspace(device: torch.device | str) -> torch.Tensor:
    """Scratch memory for any number of plans whose calls run on one stream."""
    chip = current_chip()
    ring = slot_count(chip.cores) * SLOT_BYTES * (schedule_for(chip) == "pipelined")
    return torch.empty((ring + RESULT_BYTES) // 4, dtype=torch.float32, device=device)


class Scratch:
    """Hands out the parts of a workspace in turn, and new memory for those that it cannot hold."""

    def __init__(self, workspace: torch.Tensor | None, device: torch.device) -> None:
        if workspace is not None:
            check_tensor("workspace", workspace, (workspace.numel(),), FLOAT32, device)
        self._rest, self._device = workspace, device

    @property
    def result_bytes(self) -> int:
        return RESULT_BYTES if self._rest is None else min(self._rest.nbytes, RESULT_BYTES)

    def take(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = rows * columns * dtype.itemsize // 4
        if self._rest is None or size > len(self._rest):
            return torch.empty(rows, columns, dtype=dtype, device=self._device)
        part, self._rest = self._rest[:size], self._rest[size:]
        return part.view(dtype).view(rows, columns)

    def take_ring(self, const: Constants, dtype: torch.dtype) -> Ring | None:
        """`dtype` is that of the queries."""
        if const.ring is None:
            return None
        types = (torch.float32,) * 2 + (torch.float16 if const.scaled_rows else dtype,) * 4
        parts = zip(const.ring, types, strict=True)
        return Ring(*(self.take(slot_count(const.cores), *p) if p[0] else None for p in parts))
