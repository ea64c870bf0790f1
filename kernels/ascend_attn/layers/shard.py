"""Decode context parallelism: the ranks of a group hold a sequence's keys in turn."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.arguments import check_integer


class Shard(NamedTuple):
    """Position p is held by rank `p // interleave % ranks`. A rank keeps its keys in order."""

    rank: int
    ranks: int
    interleave: int = 1

    @classmethod
    def checked(cls, numbers: Any) -> "Shard":
        given = tuple(numbers) if isinstance(numbers, tuple | list) else ()
        shard = cls(*(check_integer("shard", n) for n in given)) if len(given) in (2, 3) else None
        if not (shard and 0 <= shard.rank < shard.ranks and 0 < shard.interleave <= 1 << 16):
            raise ValueError(
                "shard must be (rank, ranks, interleave), with a rank below the number of ranks "
                f"and an interleave from 1 to 65536, got {numbers}"
            )
        return shard if shard.ranks > 1 else WHOLE

    def held(self, tokens: Any) -> Any:
        """How many of the first `tokens` it holds, for a number or an array."""
        rounds, rest = tokens // self._round, tokens % self._round - self.rank * self.interleave
        own = rest * (rest > 0) - (rest - self.interleave) * (rest > self.interleave)
        return rounds * self.interleave + own

    def position(self, key: Any) -> Any:
        """Of the key with this index among those that it holds."""
        turn, rest = key // self.interleave, key % self.interleave
        return turn * self._round + self.rank * self.interleave + rest

    @property
    def _round(self) -> int:
        return self.ranks * self.interleave


WHOLE = Shard(0, 1)


@triton.jit
def held_keys(tokens: tl.tensor, const: tl.constexpr) -> tl.tensor:
    """The kernels' form of `Shard.held`."""
    shard: tl.constexpr = const.mask.shard
    if shard.ranks > 1:
        tokens = tl.maximum(tokens, 0)
        rounds = tokens // (shard.ranks * shard.interleave)
        rest = tokens - (rounds * shard.ranks + shard.rank) * shard.interleave
        tokens = rounds * shard.interleave + tl.minimum(tl.maximum(rest, 0), shard.interleave)
    return tokens
