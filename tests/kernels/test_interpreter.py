"""The mended interpreter computes what a device computes."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from ascend_attn.interpreter import dispatch, patches, watch
from ascend_attn.samples import Sample
from ascend_attn.samples.tensors import normal
from tests.kernels.support import interpreted, small

pytestmark = interpreted
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@triton.jit
def convert(source, target, N: tl.constexpr):
    tl.store(target + tl.arange(0, N), tl.load(source + tl.arange(0, N)))


@triton.jit
def combine(left, right, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    a, b = tl.load(left + lanes), tl.load(right + lanes)
    tl.store(out + lanes, a * a)
    tl.store(out + N + lanes, a * b)  # the same types as above, but two operands
    tl.store(out + 2 * N + lanes, a + b)
    tl.store(out + 3 * N + lanes, tl.where(a < b, -a, 1.5))


@triton.jit
def block(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def product(left, right, out, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr):
    tl.store(block(out, M, N), tl.dot(tl.load(block(left, M, K)), tl.load(block(right, K, N))))


@triton.jit
def count(out, step):
    for i in range(3):
        tl.store(out + i, (i * step).to(tl.int64))
        tl.store(out + 3 + i, tl.load(out + 6, mask=i < 0, other=i))
        tl.store(out + 7 + i, (-7 - i) // 2)


@triton.jit
def reduce(source, out):
    values = tl.load(block(source, 4, 8))
    tl.store(out + tl.arange(0, 4), tl.max(values, 1))
    tl.store(out + 4 + tl.arange(0, 8), tl.min(values, 0))
    tl.store(out + 12, tl.sum(values))
    tl.store(out + 13 + tl.arange(0, 4), tl.argmax(values, 1))


@triton.jit
def swap_halves(source, target):
    halves = tl.make_tensor_descriptor(source, [2, 8], [8, 1], [1, 8])
    for half in range(2):
        at = tl.make_block_ptr(target, [2, 8], [8, 1], [1 - half, 0], [1, 8], [1, 0])
        tl.store(at, halves.load([half, 0]))


def converted(values, dtype):
    target = torch.empty(len(values), dtype=dtype)
    convert[(1,)](values, target, len(values))
    return target


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def every(dtype):
    bits = {1: torch.int8, 2: torch.int16}[dtype.itemsize]
    return torch.arange(256**dtype.itemsize).to(bits).view(dtype)


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_every_value_widens_exactly(dtype):
    assert_identical(converted(every(dtype), torch.float32), every(dtype))


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_float32_rounds_to_the_nearest_even_bfloat16(low_bits):
    values = (every(BF16).float().view(torch.int32) | low_bits).view(torch.float32)
    assert_identical(converted(values, BF16), values.to(BF16))


def test_floats_round_to_the_nearest_even_float8():
    values = every(torch.float16).float()
    fits = values.abs() <= 464
    assert_identical(converted(values, FP8).float(), values.to(FP8).float().where(fits, torch.nan))


def test_int8_becomes_bfloat16_by_value():
    assert_identical(converted(every(torch.int8), BF16), every(torch.int8))


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_arithmetic_matches_torch(dtype):
    (a, b), out = normal([0], 2, 64).to(dtype), torch.empty(4, 64, dtype=dtype)
    combine[(1,)](a, b, out, 64)
    assert_identical(out, torch.stack([a * a, a * b, a + b, torch.where(a < b, -a, 1.5)]))


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, FP8])
def test_a_dot_is_right_and_a_row_does_not_depend_on_its_place(dtype):
    left, right = normal([1], 64, 128).to(dtype), normal([2], 128, 32).to(dtype)
    whole, part = torch.empty(64, 32), torch.empty(2, 32)
    product[(1,)](left, right, whole, 64, 128, 32)
    product[(1,)](left[37:], right, part, 2, 128, 32)
    torch.testing.assert_close(whole.double(), left.double() @ right.double(), rtol=0, atol=1e-4)
    assert torch.equal(part, whole[37:39])


def test_integers_behave_as_when_compiled():
    out = torch.zeros(10, dtype=torch.int64)
    count[(1,)](out, 2**30)
    assert out.tolist() == [0, 2**30, -(2**31), 0, 1, 2, 0, -3, -4, -4]


def test_reductions_match_torch():
    values, out = normal([3], 4, 8), torch.empty(17)
    reduce[(1,)](values, out)
    parts = values.amax(1), values.amin(0), values.sum()[None], values.argmax(1)
    torch.testing.assert_close(out, torch.cat(parts))


def test_other_projects_kernels_may_use_descriptors_and_block_pointers():
    source, target = normal([4], 2, 8), torch.empty(2, 8)
    swap_halves[(1,)](source, target)
    assert torch.equal(target, source.flip(0))


def test_the_kernels_run_when_triton_was_imported_first():
    program = """
import triton.language, torch
from ascend_attn import Geometry
from ascend_attn.samples import Sample
sample = Sample(Geometry(2, 1, 64, 16, torch.bfloat16), [(3, 40)])
assert sample.mismatch(sample.run()) is None
"""
    environment = {name: v for name, v in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_threads_take_turns():
    samples = [Sample(small(), [(1, 200 + seed), (40, 90)], seed=seed) for seed in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(samples)) as pool:
            results = list(pool.map(Sample.run, samples))
    finally:
        sys.setswitchinterval(interval)
    assert list(map(Sample.mismatch, samples, results)) == [None] * 4


def test_another_release_of_triton_is_named(monkeypatch):
    patches._check_triton.cache_clear()
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    with pytest.raises(RuntimeError, match=r"need triton-ascend 3\.6, but .* 3\.7\.1"):
        Sample(small(), [(1, 1)]).run()


INTEGER_TYPES = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64]
CAST_TYPES = tl.constexpr((tl.int1, tl.int8, tl.uint16, tl.int32, tl.uint32, tl.uint64))
RESULT_COUNT = 26


@triton.jit
def store_integer_results(out, a, b, stride):
    results: tl.tuple = (
        *(a + b, a - b, a * b, a // b, a % b, a << b, a >> b, a & b, a | b, a ^ b, -a, ~a),
        *(a < b, a >= b, a == b, (a < b) & (b != 0), tl.minimum(a, b), tl.maximum(a, b)),
        *(tl.where(a > b, a, 7), 3 - a),
    )
    for index in tl.static_range(len(CAST_TYPES.value)):
        results += (a.to(CAST_TYPES.value[index]),)
    for index in tl.static_range(len(results)):
        tl.store(out + index * stride, results[index].to(tl.int64))


@triton.jit
def compute_integer_pairs(values, out, N: tl.constexpr):
    """Store each result for scalars, for a scalar with a block either way, and for blocks."""
    lanes = tl.arange(0, N)
    row, stride = tl.load(values + lanes), 4 * N * N
    for i in range(N):
        scalar = tl.load(values + i)
        for j in range(N):
            store_integer_results(out + i * N + j, scalar, tl.load(values + j), stride)
        store_integer_results(out + (N + i) * N + lanes, scalar, row, stride)
        store_integer_results(out + (2 * N + lanes) * N + i, row, scalar, stride)
    left, right = tl.broadcast(row[:, None], row[None, :])
    store_integer_results(block(out + 3 * N * N, N, N), left, right, stride)


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_integer_scalars_give_the_results_of_blocks(dtype):
    """Scalars are computed with Python ints, and blocks with NumPy."""
    limits = torch.iinfo(dtype)
    edges = [limits.min, limits.min + 1, limits.max, limits.max // 2 + 1, limits.bits]
    values = torch.tensor([*edges, 0, 1, 2, 7, -1, -2, -7, 63, 2**30, -(2**30), 2**31]).to(dtype)
    out = torch.zeros(RESULT_COUNT, 4, 16, 16, dtype=torch.int64)
    compute_integer_pairs[(1,)](values, out, 16)
    assert torch.equal(out, out[:, 3:].expand_as(out))
    assert out.flatten(1).any(1).all()


@triton.jit
def store_with_constants(values, out):
    value = tl.load(values)
    tl.store(out, value * 1)
    tl.store(out + 1, value * 1.0)
    integer = 1
    real = 1.0
    tl.store(out + 2, value * integer)
    tl.store(out + 3, value * real)
    for index in range(2):
        tl.store(out + 4 + index, tl.constexpr(10) + index)  # a constexpr that wraps a tensor


def test_equal_constants_of_different_types_do_not_share_a_function():
    out = torch.zeros(6, dtype=torch.float64)
    store_with_constants[(1,)](torch.tensor([2**24 + 1], dtype=torch.int32), out)
    assert out.tolist() == [2**24 + 1, 2**24, 2**24 + 1, 2**24, 10, 11]


@triton.jit
def load_through_derived_pointers(first, second, addresses, out):
    for index in range(2):
        tl.store(out + index, tl.load(tl.where(index == 0, first, second) + 1))
        pointer = tl.load(addresses + index).to(tl.pointer_type(tl.int32))
        tl.store(out + 2 + index, tl.load(pointer + 1))
    tl.store(out + 4, tl.load(first.to(tl.pointer_type(tl.int16)) + 2))
    tl.store(out + 5, tl.load(second - 1))


@pytest.mark.parametrize("memory_check", [None])  # these pointers leave their own tensors
def test_pointers_may_be_selected_cast_or_loaded(memory_check):
    first, second = torch.tensor([[1, 2], [3, 4]], dtype=torch.int32)
    addresses = torch.tensor([first.data_ptr(), second.data_ptr()])
    out = torch.zeros(6, dtype=torch.int32)
    load_through_derived_pointers[(1,)](first, second, addresses, out)
    assert out.tolist() == [2, 4, 2, 4, 2, 2]


@triton.jit
def copy_window(source, target, row, column):
    window = tl.make_block_ptr(source, [3, 5], [5, 1], [row, column], [4, 4], [1, 0])
    tl.store(block(target, 4, 4), tl.load(window, boundary_check=(0, 1), padding_option="nan"))


@pytest.mark.parametrize("row", [-5, -1, 0, 2, 4])
@pytest.mark.parametrize("column", [-2, 0, 3])
def test_a_block_pointer_is_padded_on_every_side(row, column):
    source, target = normal([5], 3, 5), torch.empty(4, 4)
    copy_window[(1,)](source, target, row, column)
    padded = torch.nn.functional.pad(source, (8, 8, 8, 8), value=torch.nan)
    assert_identical(target, padded[8 + row : 12 + row, 8 + column : 12 + column])


@triton.jit
def copy_scalar_and_block(source, target):
    program = tl.program_id(0)
    tl.store(target + program, tl.load(source + 3 + program))
    lanes = 2 + 2 * program + tl.arange(0, 2)
    tl.store(target + lanes, tl.load(source + lanes, mask=lanes < 5, other=-1))


class AccessLog(list):
    def begin(self, kernel, arguments):
        self.clear()

    def load(self, program, tensor, offsets, mask):
        self.append(("load", program, offsets.tolist(), mask is None or mask.tolist()))

    def store(self, program, tensor, offsets, mask, values):
        self.append(("store", program, offsets.tolist(), values.tolist()))


def test_a_watcher_sees_the_accesses_of_functions_generated_without_it():
    source, target, log = torch.arange(6) * 10, torch.zeros(6, dtype=torch.int64), AccessLog()
    copy_scalar_and_block[(2,)](source, target)
    with watch(log):
        copy_scalar_and_block[(2,)](source, target)
    assert log == [
        ("load", 0, [3], True),
        ("store", 0, [0], [30]),
        ("load", 0, [2, 3], True),
        ("store", 0, [2, 3], [20, 30]),
        ("load", 1, [4], True),
        ("store", 1, [1], [40]),
        ("load", 1, [4, 5], [True, False]),
        ("store", 1, [4, 5], [40, -1]),
    ]


def test_a_second_launch_records_no_operation(monkeypatch):
    sample = Sample(small(), [(1, 200), (40, 90)])
    sample.run()
    monkeypatch.delattr(dispatch, "record_builtin")
    assert sample.mismatch(sample.run()) is None


@pytest.mark.parametrize("memory_check", [None])  # it holds the last launch's arguments
def test_generated_functions_hold_no_reference_to_an_argument(memory_check):
    source = torch.ones(24, dtype=torch.int16)
    reference = weakref.ref(source)
    convert[(1,)](source, torch.empty(24, dtype=torch.float64), 24)
    del source
    gc.collect()
    assert reference() is None
