"""One cache write on random tensors, and its answer."""

from collections.abc import Sequence
from typing import Any

import torch

import ascend_attn
from ascend_attn import Geometry, reference
from ascend_attn.runtime import device_type
from ascend_attn.samples.batch import Arrangement
from ascend_attn.samples.compare import mismatch
from ascend_attn.samples.layer import Layer
from ascend_attn.samples.layouts import lay_out
from ascend_attn.samples.sample import PLAIN
from ascend_attn.samples.tensors import moved, normal, poison


def usual_slots(page_size: int) -> list[int]:
    """Lone tokens, a padding token, and a run that crosses from one page to another."""
    run = [*range(2 * page_size + 3, 3 * page_size), *range(page_size, page_size + 11)]
    return [4 * page_size - 1, -1, 0, *run, -1, 7]


class WriteSample:
    """`reshape_and_cache(*tensors, **arguments)` into `pages` pages that are already in use.

    `slots` count from the arrangement's first page. `descales` replace the made-up ones.
    """

    operation = "reshape_and_cache"

    def __init__(
        self,
        geometry: Geometry,
        slots: Sequence[int] | None = None,
        arrangement: Arrangement = PLAIN,
        *,
        pages: int = 4,
        slot_dtype: torch.dtype = torch.int32,
        gain: float = 1.0,
        seed: int = 0,
        device: torch.device | str | None = None,
        **descales: Any,
    ) -> None:
        g, device, self.first_page = geometry, device or device_type(), arrangement.first_page
        mapping = torch.tensor(
            usual_slots(g.page_size) if slots is None else slots, dtype=slot_dtype
        )
        descales = {name: moved(v, "cpu") for name, v in (Layer(g).descales() | descales).items()}
        new, old = [], []
        for part, dim in enumerate((g.head_dim, g.v_head_dim)):
            heads = g.kv_heads + (g.q_heads if arrangement.fused_q else 0)
            rows = poison(len(mapping) + arrangement.pad_tokens, heads, dim, dtype=g.dtype)
            values = gain * normal([seed, part], len(mapping), g.kv_heads, dim)
            rows[: len(mapping), -g.kv_heads :] = values
            new.append(rows.to(device)[:, -g.kv_heads :])
            values = normal([seed, 2 + part], pages, g.page_size, g.kv_heads, dim)
            old.append(reference.quantize(values, 0.05, g.kv_dtype))

        k_cache, v_cache = self.expected = old[0].clone(), old[1].clone()
        key, value = new[0].cpu(), new[1].cpu()
        reference.reshape_and_cache(key, value, k_cache, v_cache, mapping, **descales)
        self.caches = lay_out(old[0], old[1], arrangement.layout, self.first_page, device)
        mapping = torch.where(mapping < 0, mapping, mapping + self.first_page * g.page_size)
        self.tensors = (*new, *self.caches, mapping.to(device))
        self.arguments = {name: moved(scale, device) for name, scale in descales.items()}

    def run(self) -> None:
        ascend_attn.reshape_and_cache(*self.tensors, **self.arguments)

    def mismatch(self) -> str | None:
        """What is wrong with the caches after `run`, or None."""
        for name, cache, expected in zip("kv", self.caches, self.expected, strict=True):
            actual = cache[self.first_page :].cpu()
            if actual.dtype.itemsize == 1:
                actual = _without_rounding_ties(actual, expected)
            if wrong := mismatch(f"{name}_cache", actual, expected, 0):
                return wrong
        return None


def _without_rounding_ties(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """A device's division may be a last bit off, which rounds a rare value to the next code."""
    next_code = (actual.view(torch.int8).int() - expected.view(torch.int8).int()).abs() == 1
    if next_code.sum() > 1 + actual.numel() // 10_000:
        return actual
    return torch.where(next_code, expected.float(), actual.float())
