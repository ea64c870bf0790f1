"""Which keys a query sees. All that the project knows of a mask is in this file."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import triton
import triton.language as tl

from ascend_attn.arguments import check_integer
from ascend_attn.layers.shard import WHOLE, Shard, held_keys
from ascend_attn.mods import check_function

MAX_CONTEXT = 1 << 24  # positions are compared in float32, which is exact up to here


def _option(name: str, meaning: str, off: Any = 0) -> Any:
    """A field that takes a size. Commands, tests and benchmarks know it by `name`."""
    return field(default=off, metadata={"name": name, "meaning": meaning})


@dataclass(frozen=True)
class Mask:
    """The fields are keywords of the operations. Each can only hide keys.

    A query sees one run of keys that includes its own, and neither end of that run falls as the
    query's position grows. Its position is negative if its sequence has more queries than keys.
    """

    causal: bool = True
    window_size: tuple[int, int] = _option("window", "a sliding window of this many keys", (-1, -1))
    attention_chunk: int = _option("chunk", "local attention within chunks of this many keys")
    causal_block: int = _option("block", "causal attention between blocks of this many keys")
    shard: Shard = WHOLE  # the keys that are at hand
    key_bounds: Any = None  # the user's own rule, which `sees` leaves out: see `mods`

    def __post_init__(self) -> None:
        """Check the fields, and give each mask one spelling."""
        values = vars(self)
        for name in (each.name for each in fields(self) if each.type is int):
            values[name] = check_integer(name, values[name])
            if not 0 <= values[name] <= MAX_CONTEXT:
                raise ValueError(f"{name} must be from 0 to {MAX_CONTEXT}, got {values[name]}")
        values["causal"] = bool(self.causal) and not self.causal_block
        left, right = _window(self.window_size)
        values["window_size"] = (left, -1 if self.causal else right)
        values["shard"] = Shard.checked(self.shard)
        check_function("key_bounds", self.key_bounds)

    def sees(self, query: Any, key: Any) -> Any:
        """The reference's rule, for positions as numbers or as arrays that broadcast."""
        left, right = self.window_size
        seen = (key <= query) | (not self.causal)
        if left >= 0:
            seen &= key >= query - left
        if right >= 0:
            seen &= key <= query + right
        if self.attention_chunk:
            seen &= key // self.attention_chunk == query // self.attention_chunk
        if self.causal_block:
            seen &= key // self.causal_block <= query // self.causal_block
        return seen

    @property
    def hides_early_keys(self) -> bool:
        return self.key_bounds is not None or not self.sees(MAX_CONTEXT - 1, 0)

    def bounds(self, queries: Any, keys: int) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last of `keys` keys that each position sees, searched out by `sees`."""
        first = last = queries = np.asarray(queries)
        for step in (1 << bit for bit in reversed(range(keys.bit_length()))):
            first = first - step * ((first >= step) & self.sees(queries, first - step))
            last = last + step * ((last + step < keys) & self.sees(queries, last + step))
        return first, last

    def sizes(self) -> dict[str, int]:
        """The options that are on, by name. A window counts the query's own key."""
        values = vars(self) | {"window_size": self.window_size[0] + 1}
        return {name: size for name, each in OPTIONS.items() if (size := values[each.name])}

    def uses_only(self, *names: str) -> bool:
        return self.sizes().keys() <= set(names)

    @classmethod
    def of(cls, causal: bool = True, window: int = 0, **sizes: int) -> "Mask":
        """The inverse of `sizes`. Unless the mask is causal, a window reaches both ways."""
        others: dict[str, Any] = {OPTIONS[name].name: size for name, size in sizes.items()}
        return cls(causal, (window - 1, window - 1), **others)


OPTIONS = {each.metadata["name"]: each for each in fields(Mask) if each.metadata}


@triton.jit
def visible_keys(
    position: tl.tensor, keys: tl.tensor, request: tl.tensor, tensors: tl.tuple,
    const: tl.constexpr, bounded: tl.constexpr = True,
) -> tl.tuple:  # fmt: skip
    """The kernels' rule: the first and the last of `keys` keys that a query sees, both included.

    The planner calls it on scalars to skip pages, and attention on vectors to mask scores. Unless
    `bounded`, it leaves the user's bounds out.
    """
    mask: tl.constexpr = const.mask
    first = position * 0
    last = first + keys - 1
    if mask.causal and mask.shard.ranks > 1:
        last = tl.minimum(last, held_keys(position + 1, const) - 1)
    elif mask.causal:
        last = tl.minimum(last, position)
    if mask.window_size[0] >= 0:
        first = tl.maximum(first, position - mask.window_size[0])
    if mask.window_size[1] >= 0:
        last = tl.minimum(last, position + mask.window_size[1])
    if mask.attention_chunk > 0:
        end = _block_end(position, mask.attention_chunk)
        first = tl.maximum(first, end - mask.attention_chunk)
        last = tl.minimum(last, end - 1)
    if mask.causal_block > 0:
        last = tl.minimum(last, _block_end(position, mask.causal_block) - 1)
    if bounded and mask.key_bounds is not None:
        bounds = const.mods.key_bounds(request, position, tensors)
        first = tl.minimum(tl.maximum(first, bounds[0]), keys)
        last = tl.maximum(tl.minimum(last, bounds[1]), -1)
    return first, last


@triton.jit
def _block_end(position: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """One past the block that holds a position. Triton's `//` would round a negative one up."""
    return tl.maximum(position + size, 0) // size * size


def _window(sides: Any) -> tuple[int, int]:
    if sides is None:
        return -1, -1
    if not isinstance(sides, Collection) or len(sides) != 2 or min(sides) < -1:
        raise ValueError(f"window_size must be (left, right), each from -1 up, got {sides}")
    left, right = (-1 if s >= MAX_CONTEXT else check_integer("window_size", s) for s in sides)
    return left, right


CAUSAL, UNMASKED = Mask(), Mask(causal=False)
