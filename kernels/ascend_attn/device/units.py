"""Flags between the cube and the two vector units of a core."""

import triton
import triton.language as tl

try:
    import triton.language.extra.cann.extension as al
except ImportError:  # upstream Triton, for a GPU, compiles none of this
    al = None

_CAUGHT_UP = tl.constexpr(12)  # the compiler takes its own flags from 0 up and from 15 down


@triton.jit
def cube_waits_for_vectors() -> None:
    """Hold the cube's next result until both vector units have stored all that came before.

    For the automatic schedule, where A5's compiler accepts such flags in only one loop.
    """
    al.sync_block_set("vector", "cube", _CAUGHT_UP, al.PIPE.PIPE_MTE3, al.PIPE.PIPE_FIX)
    al.sync_block_wait("vector", "cube", _CAUGHT_UP, al.PIPE.PIPE_MTE3, al.PIPE.PIPE_FIX)


@triton.jit
def tell_cube(flag: tl.constexpr) -> None:
    """Once this vector unit's stores are over."""
    al.sync_block_set("vector", "cube", flag, al.PIPE.PIPE_MTE3, al.PIPE.PIPE_S)


@triton.jit
def wait_for_vectors(flag: tl.constexpr) -> None:
    al.sync_block_wait("vector", "cube", flag, al.PIPE.PIPE_MTE3, al.PIPE.PIPE_S)


@triton.jit
def tell_vectors(flag: tl.constexpr) -> None:
    """Once the cube's stores are over."""
    al.sync_block_set("cube", "vector", flag, al.PIPE.PIPE_FIX, al.PIPE.PIPE_S)


@triton.jit
def wait_for_cube(flag: tl.constexpr) -> None:
    al.sync_block_wait("cube", "vector", flag, al.PIPE.PIPE_FIX, al.PIPE.PIPE_S)


@triton.jit
def half() -> tl.tensor:
    """Which of its core's two vector units this is."""
    return al.sub_vec_id().to(tl.int32)


@triton.jit
def keep(block: tl.tensor, buffers: tl.constexpr) -> None:
    """Buffers for a block that a loop loads, so that several of its DMAs can be under way."""
    al.compile_hint(block, "hivm.multi_buffer", buffers)


@triton.jit
def keep_apart(block: tl.tensor) -> None:
    """Buffers that nothing else uses. Before it reuses one, the compiler lets all loads end."""
    al.compile_hint(block, "mem_unique")


@triton.jit
def slice_rows(block: tl.tensor, first: tl.tensor, rows: tl.constexpr) -> tl.tensor:
    return al.extract_slice(block, [first, 0], [rows, block.shape[1]], [1, 1])


@triton.jit
def replace_rows(block: tl.tensor, first: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return al.insert_slice(block, rows, [first, 0], [rows.shape[0], rows.shape[1]], [1, 1])


@triton.jit
def sum_only_loaded(left: tl.tensor, right: tl.tensor) -> None:
    """Their product runs over the keys that their masks loaded, and the rest is not zeroed.

    Before it zeroes a buffer of the cube, the compiler lets all loads end.
    """
    al.compile_hint(left, "dot_pad_only_k")
    al.compile_hint(right, "dot_pad_only_k")
