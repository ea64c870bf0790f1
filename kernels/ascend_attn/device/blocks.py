"""Small operations on blocks. Every lane's address stays inside its tensor, masked or not."""

import triton
import triton.language as tl


@triton.constexpr_function
def side(size: int, upstream: bool) -> int:
    """The side of a block that holds `size` elements. Upstream Triton needs a power of two."""
    return 1 << (size - 1).bit_length() if upstream else size


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def put(vector: tl.tensor, index: tl.tensor, value: tl.tensor) -> tl.tensor:
    """The vector with one element replaced."""
    chosen = tl.arange(0, vector.shape[0]).to(tl.float32) == tl.cast(index, tl.float32)
    return tl.where(chosen, tl.cast(value, vector.dtype), vector)


@triton.jit
def pick(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    """One element of a vector."""
    chosen = tl.arange(0, vector.shape[0]).to(tl.float32) == tl.cast(index, tl.float32)
    return tl.sum(tl.where(chosen, vector, 0), 0)


@triton.jit
def copy_aligned(values: tl.tensor, positive: tl.tensor) -> tl.tensor:
    """Return float32 `values` in a new buffer. `positive` is any run-time integer above zero.

    The compiler cannot prove that a loop-carried buffer is aligned, so before a store it would
    copy it element by element. This is one vector multiplication by a 1 that it cannot fold.
    """
    return values * tl.minimum(positive, 1).to(tl.float32)


@triton.jit
def load_run(pointer: tl.tensor, first: tl.tensor, end: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """`size` elements from number `first` on. Those from `end` on are 0, and are not addressed."""
    block = tl.make_block_ptr(pointer + first, (end - first,), (1,), (0,), (size,), (0,))
    return tl.load(block, boundary_check=(0,), padding_option="zero")


@triton.jit
def lanes(size: tl.constexpr, upstream: tl.constexpr) -> tl.tensor:
    """0 to size - 1. Lanes added as padding repeat the last one."""
    index = tl.arange(0, side(size, upstream))
    if side(size, upstream) != size:
        index = tl.minimum(index, size - 1)
    return index


@triton.jit
def without_padding(block: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Zero the columns that `lanes` added, before a dot sums over them."""
    if block.shape[1] != size:
        block = tl.where(tl.arange(0, block.shape[1])[None, :] < size, block, 0.0).to(block.dtype)
    return block


@triton.jit
def per_head(pointer: tl.tensor, row: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """For each row of a tile, the value of its head. A gather would go element by element."""
    if tile.heads == tile.rows:
        values = tl.load(pointer + row).to(tl.float32)
    else:
        head_of_row = (row - quotient(row, tile.heads) * tile.heads).to(tl.float32)
        # A plain splat would become a scalar that the compiler hands to the cube, with no flag.
        values = row.to(tl.float32) * 0.0 + tl.load(pointer).to(tl.float32)
        for head in range(1, tile.heads):
            own = head_of_row == tl.cast(head, tl.float32)
            values = tl.where(own, tl.load(pointer + head).to(tl.float32), values)
    return values


@triton.jit
def by_token(first: tl.tensor, count: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """Some rows of a vector unit, numbered token by token. Those of a paired tile are not."""
    row = first + tl.arange(0, count)
    if tile.paired:
        group: tl.constexpr = tile.heads // 2
        row += quotient(row, group) * group - first // (tile.rows // 2) * (tile.rows - group)
    return row


@triton.jit
def quotient(row: tl.tensor, divisor: tl.constexpr) -> tl.tensor:
    """`row // divisor` for the rows of a tile. Ascend takes seven instructions for `//`."""
    if divisor > 1:
        row = row * (((1 << 20) + divisor - 1) // divisor) >> 20
    return row
