"""Which tile a sequence takes, and what that asks of the workspace and of the queues."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from ascend_attn.planning.constants import Constants

_APART = tl.constexpr(8)  # without room, up to an eighth of a prefill tile goes token by token


@triton.jit
def room_wanted(queries: tl.tensor, tokens: tl.tensor, const: tl.constexpr) -> tl.tensor:
    """Tokens of the workspace for sequences that share no prefix. A vector must be float32."""
    tallest: tl.constexpr = const.tiles[const.prefix_shape]
    decodes: tl.constexpr = const.tiles[0].kind == "decode"
    wanted = queries * 0
    if not (tallest.direct or (decodes and tallest.tokens == 1)):
        packed = (queries > (1 if decodes else 0)) & (queries < _long_from(tokens, const))
        wanted = tl.where(packed, queries, 0)
    return wanted


@triton.jit
def choose_tile(
    queries: tl.tensor, sharing: tl.tensor, full: tl.tensor, tokens: tl.tensor, const: tl.constexpr
) -> tl.tensor:
    """The tile shape for a sequence. `full` says that it has not got the room that it wants."""
    tallest: tl.constexpr = const.prefix_shape
    decodes: tl.constexpr = 1 if const.tiles[0].kind == "decode" else 0
    height: tl.constexpr = const.tiles[const.prefill_shape].tokens
    shape = tallest
    for shorter in tl.static_range(tallest - 1, decodes - 1, -1):
        shape = tl.where(queries <= const.tiles[shorter].tokens, shorter, shape)
    long = (queries >= _long_from(tokens, const)) & ~sharing
    # A batch too small for a prefill tile runs out of room only if its offsets are wrong.
    shape = tl.where(long | full, tl.where(tokens >= height, const.prefill_shape, -1), shape)
    if decodes:
        # Token by token, where packing gains nothing or has no room.
        apart = (full & (queries * _APART <= height)) | (~long & (const.tiles[tallest].tokens == 1))
        shape = tl.where((queries == 1) | apart, 0, shape)
    return shape


@triton.jit
def _long_from(tokens: tl.tensor, const: tl.constexpr) -> tl.tensor:
    """The fewest queries that take prefill tiles, in a batch of `tokens`."""
    height: tl.constexpr = const.tiles[const.prefill_shape].tokens
    return tl.where(tokens >= height, const.prefill_from, height)


def most_tasks(const: "Constants", rows: int, tokens: int, sharing_rows: int) -> int:
    """The longest that any queue can get."""
    height, tallest = const.tiles[const.prefill_shape].tokens, const.tiles[const.prefix_shape]

    def tiles(longest: int, tile_tokens: int) -> int:
        return min(rows * -(-longest // tile_tokens), rows + tokens // tile_tokens, tokens)

    return max(
        tiles(tokens, height),
        # A group has no more tasks than rows.
        tiles(max(const.prefill_from, height), tallest.tokens) + sharing_rows,
        0 if tallest.direct else tiles(height // _APART.value, 1),
    )


def most_room(const: "Constants", tokens: int, sharing_rows: int) -> int:
    """The most tokens of the workspace that a batch can use."""
    tallest = const.tiles[const.prefix_shape]
    shared = min(tokens, sharing_rows * tallest.tokens)
    return shared + (shared if tallest.direct else tokens)
