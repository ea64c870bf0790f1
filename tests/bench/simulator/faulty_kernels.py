"""Small kernels for the simulator. Each is right, or has one fault on request."""

import torch

from ascend_attn.launch import Launch

# isort: split
import triton
import triton.language as tl
import triton.language.extra.cann.extension as al

SIDE = tl.constexpr(32)
SCORED, TAKEN = tl.constexpr(0), tl.constexpr(1)
BY_HAND = {"disable_auto_inject_block_sync": True}


@triton.jit
def _tile(start, index, rows: tl.constexpr = SIDE):
    return start + (index * rows + tl.arange(0, rows)[:, None]) * SIDE + tl.arange(0, SIDE)[None, :]


@triton.jit(do_not_specialize=["rounds"])
def _ring(a, b, ring, out, rounds, SLOTS: tl.constexpr, AHEAD: tl.constexpr, FAULT: tl.constexpr):
    """The cube multiplies up to AHEAD rounds before the vector units add 1 to its product."""
    with al.scope(core_mode="cube"):
        for turn in range(rounds):
            if turn >= AHEAD:
                al.sync_block_wait("vector", "cube", TAKEN, al.PIPE.PIPE_MTE2, al.PIPE.PIPE_S)
            product = tl.dot(tl.load(_tile(a, turn)), tl.load(_tile(b, 0)))
            tl.store(_tile(ring, turn % SLOTS), product)
            if FAULT == "wrong pipe":
                al.sync_block_set("cube", "vector", SCORED, al.PIPE.PIPE_MTE2, al.PIPE.PIPE_S)
            elif FAULT != "no flag":
                al.sync_block_set("cube", "vector", SCORED, al.PIPE.PIPE_FIX, al.PIPE.PIPE_S)
        for _ in range(AHEAD - (FAULT == "one wait less")):
            al.sync_block_wait("vector", "cube", TAKEN, al.PIPE.PIPE_MTE2, al.PIPE.PIPE_S)
    with al.scope(core_mode="vector"):
        half = al.sub_vec_id().to(tl.int32)
        for turn in range(rounds):
            if FAULT != "no wait":
                al.sync_block_wait("cube", "vector", SCORED, al.PIPE.PIPE_FIX, al.PIPE.PIPE_S)
            rows = tl.load(_tile(ring, 2 * (turn % SLOTS) + half, SIDE // 2))
            al.sync_block_set("vector", "cube", TAKEN, al.PIPE.PIPE_MTE2, al.PIPE.PIPE_S)
            own = 0 if FAULT == "same rows" else half
            tl.store(_tile(out, 2 * turn + own, SIDE // 2), rows + 1)


def factors(rounds):
    generator = torch.Generator().manual_seed(0)
    sizes = (rounds, 32, 32), (32, 32)
    return [torch.randint(-4, 5, size, generator=generator).half() for size in sizes]


def ring(fault="", slots=2, ahead=2, rounds=5, **options):
    """A launch, its output, and what that should be."""
    a, b = factors(rounds)
    held, out = torch.full((slots, 32, 32), torch.nan), torch.full((rounds, 32, 32), torch.nan)
    launch = Launch(_ring, (1,), (a, b, held, out, rounds, slots, ahead, fault), BY_HAND | options)
    return launch, out, a.float() @ b.float() + 1


@triton.jit(do_not_specialize=["more"])
def _branch_round_a_dot(a, b, held, out, more):
    with al.scope(core_mode="cube"):
        product = tl.dot(tl.load(_tile(a, 0)), tl.load(_tile(b, 0)))
        if more > 0:
            product = tl.dot(tl.load(_tile(a, 1)), tl.load(_tile(b, 0)), product)
        tl.store(_tile(held, 0), product)
        al.sync_block_set("cube", "vector", SCORED, al.PIPE.PIPE_FIX, al.PIPE.PIPE_S)
    with al.scope(core_mode="vector"):
        half = al.sub_vec_id().to(tl.int32)
        al.sync_block_wait("cube", "vector", SCORED, al.PIPE.PIPE_FIX, al.PIPE.PIPE_S)
        tl.store(_tile(out, half, SIDE // 2), tl.load(_tile(held, half, SIDE // 2)) + 1)


def branch_round_a_dot():
    (a, b), (held, out) = factors(2), torch.full((2, 32, 32), torch.nan)
    launch = Launch(_branch_round_a_dot, (1,), (a, b, held, out, 1), BY_HAND)
    return launch, out, (a.float() @ b.float()).sum(0) + 1


@triton.jit
def _sum_outside_a_scope(a, b, out):
    tl.store(_tile(out, 0), tl.dot(tl.load(_tile(a, 0)), tl.load(_tile(b, 0))) + 1)


def sum_outside_a_scope():
    (a, b), out = factors(1), torch.full((32, 32), torch.nan)
    return (
        Launch(_sum_outside_a_scope, (1,), (a, b, out), BY_HAND),
        out,
        a[0].float() @ b.float() + 1,
    )


@triton.jit(do_not_specialize=["times"])
def _zeroed_in_a_loop(source, out, times):
    values = tl.load(_tile(source, 0))
    for _ in range(times):
        values = tl.zeros([SIDE, SIDE], tl.float32)
    tl.store(_tile(out, 0), values)


def zeroed_in_a_loop(times):
    source, out = torch.ones(32, 32), torch.full((32, 32), torch.nan)
    return Launch(_zeroed_in_a_loop, (1,), (source, out, times), {}), out, source * (times == 0)


@triton.jit(do_not_specialize=["shift"])
def _neighbours(source, held, out, shift, BARRIER: tl.constexpr):
    """Each program doubles a tile, and then takes up that of the program `shift` further on."""
    own = tl.program_id(0)
    tile = tl.load(_tile(source, own))
    tl.store(_tile(held, own), tile + tile)
    if BARRIER:
        al.sync_block_all("all_vector", 3)
    taken = tl.load(_tile(held, (own + shift) % 2))
    tl.store(_tile(out, own), tl.exp(taken - tile) - tl.max(tile, 1)[:, None])


def neighbours(shift=0, barrier=False, tiles=2):
    source = torch.rand(tiles, 32, 32, generator=torch.Generator().manual_seed(0))
    held, out = torch.full((2, 2, 32, 32), torch.nan)
    expected = (2 * source.roll(shift, 0) - source).exp() - source.amax(2, keepdim=True)
    return Launch(_neighbours, (2,), (source, held, out, shift, barrier), {}), out, expected


@triton.jit(do_not_specialize=["a", "b"])
def _scalars(out, a, b, x):
    quotient = tl.where(x != x, a // b, a % b)
    tl.store(out + tl.arange(0, 8), tl.full([8], (a * a >> 3) + quotient, tl.int32))


def scalars(a, b, x):
    out = torch.zeros(8, dtype=torch.int32)
    return Launch(_scalars, (1,), (out, a, b, x), {}), out


@triton.jit
def _running_sum(source, out):
    tl.store(_tile(out, 0), tl.cumsum(tl.load(_tile(source, 0)), 0))


def running_sum():
    return Launch(_running_sum, (1,), (torch.ones(32, 32), torch.zeros(32, 32)), {})
