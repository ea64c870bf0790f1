"""One merge of two partial results on random tensors, and its answer."""

from typing import Any

import torch
from torch import Tensor

import ascend_attn
from ascend_attn import reference
from ascend_attn.runtime import device_type
from ascend_attn.samples.compare import result_mismatch
from ascend_attn.samples.tensors import normal


class MergeSample:
    """`merge_attn_states(*tensors)`. Rows that saw no key are marked by either infinity."""

    operation = "merge_attn_states"

    def __init__(
        self,
        tokens: int,
        heads: int,
        dim: int,
        dtype: torch.dtype,
        *,
        running_total: bool = False,  # the first part, and so the result, are float32
        lse_gain: float = 3.0,
        seed: int = 0,
        device: torch.device | str | None = None,
    ) -> None:
        parts, self.dtype = [], torch.float32 if running_total else dtype
        for part, its_dtype in enumerate((self.dtype, dtype)):
            empty = normal([seed, 0, part], tokens, heads) > 0.8
            out = normal([seed, 1, part], tokens, heads, dim).masked_fill(
                empty[..., None], torch.nan
            )
            lse = lse_gain * normal([seed, 2, part], heads, tokens)
            parts += [out.to(its_dtype), torch.where(empty.T, lse.sign() * torch.inf, lse)]
        wide = (part.double() for part in parts)
        self.expected = reference.merge_attn_states(*wide, return_softmax_lse=True)
        self.tensors = tuple(part.to(device or device_type()) for part in parts)

    def run(self, **arguments: Any) -> Any:
        return ascend_attn.merge_attn_states(*self.tensors, **arguments)

    def mismatch(self, out: Tensor, lse: Tensor | None = None) -> str | None:
        return result_mismatch(out, lse, self.expected, self.dtype)
