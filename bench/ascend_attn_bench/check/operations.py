"""Compares an operation with its reference: eagerly and under replay, or in the simulator."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from ascend_attn.chips import Chip
from ascend_attn.runtime import device_type
from ascend_attn.samples import Arrangement, Layer, MergeSample, Request, Sample, WriteSample
from ascend_attn.telling import long_batches, telling_batch
from ascend_attn_bench.check.graphs import captured
from ascend_attn_bench.simulator import simulated

Outcomes = Iterator[tuple[str, str | None]]  # how a run was made, and what was wrong with it


@dataclass(frozen=True)
class Check:
    operation: str  # a key of OPERATIONS
    layer: Layer
    chip: Chip
    compiled: bool  # whether the chip's programs are simulated, and nothing runs on a device
    seed: int
    repeats: int
    requests: int  # random ones, beyond those that every check has

    def __str__(self) -> str:
        return f"{self.operation} {self.layer}" + f", simulated on {self.chip.name}" * self.compiled

    def first_fault(self) -> str | None:
        try:
            with simulated(self.chip, self.seed) if self.compiled else nullcontext():
                outcomes = OPERATIONS[self.operation](self)
                return next((f"{how}: {wrong}" for how, wrong in outcomes if wrong), None)
        except Exception as error:  # a kernel that does not compile or run is a finding too
            return f"{type(error).__name__}: {error}"


def _attention(check: Check) -> Outcomes:
    g = check.layer.geometry
    requests = _random_requests(check) + telling_batch(g, check.chip)
    arrangement = Arrangement(page_order=check.seed, pad_tokens=3)
    sample = Sample(g, requests, arrangement, q_gain=2, seed=check.seed, **check.layer.options())
    yield "with the log-sum-exp", sample.mismatch(*sample.run(return_softmax_lse=True))

    plan, out = sample.plan(), torch.empty_like(sample.expected[0], dtype=g.dtype).to(device_type())
    lengths = [each for name, each in sample.arguments.items() if "seq" in name]

    def step() -> tuple[torch.Tensor]:
        return (sample.run(out=out, plan=sample.refresh(plan)),)

    yield from _eager_and_replayed(check, step, sample.mismatch, lengths)
    if check.compiled or device_type() != "cpu":  # they are too slow to interpret
        for batch in long_batches(g, check.chip):
            long = Sample(g, batch, arrangement, q_gain=2, seed=check.seed, **check.layer.options())
            yield "with long requests", long.mismatch(long.run())


def _random_requests(check: Check) -> list[Request]:
    """Decodes, drafts and prefill chunks of uneven length, to keep every core busy at once."""
    draw = random.Random(check.seed)
    queries = [draw.choice((1, 1, 1, 2, 5, draw.randint(6, 200))) for _ in range(check.requests)]
    return [Request(count, count + draw.randrange(1500)) for count in queries]


def _merge(check: Check) -> Outcomes:
    g = check.layer.geometry
    sample = MergeSample(5 + 8 * check.requests, g.q_heads, g.v_head_dim, g.dtype, seed=check.seed)
    yield from _eager_and_replayed(
        check, lambda: sample.run(return_softmax_lse=True), sample.mismatch, []
    )


def _eager_and_replayed(
    check: Check,
    step: Callable[[], tuple[torch.Tensor, ...]],
    mismatch: Callable[..., str | None],
    lengths: list[torch.Tensor],
) -> Outcomes:
    """A race shows as a change of bits between runs, even where it stays within the tolerance."""
    results = step()
    yield "eager", mismatch(*results)
    first = [result.cpu().clone() for result in results]

    def judge(results: tuple[torch.Tensor, ...]) -> str | None:
        same = all(torch.equal(a.cpu(), b) for a, b in zip(results, first, strict=True))
        return None if same else mismatch(*results) or "the bits differ from the first run's"

    for repeat in range(1, check.repeats):
        _spoil(results)
        yield f"eager, run {repeat + 1}", judge(results := step())
    if check.compiled:  # a replay would run the same programs
        return
    with _filled(lengths, 0), captured(device_type()) as graph:
        results = step()
    for repeat in range(check.repeats):
        _spoil(results)
        graph.replay()
        yield f"graph replay {repeat + 1}", judge(results)


def _write(check: Check) -> Outcomes:
    sample = WriteSample(check.layer.geometry, seed=check.seed, **check.layer.descales())
    before = [cache.clone() for cache in sample.caches]

    def repeated(how: str, run: Callable[[], None]) -> Outcomes:
        for repeat in range(check.repeats):
            for cache, old in zip(sample.caches, before, strict=True):
                cache.copy_(old)
            run()
            yield f"{how} {repeat + 1}", sample.mismatch()

    yield from repeated("eager, run", sample.run)
    if check.compiled:
        return
    with _filled([sample.tensors[-1]], -1), captured(device_type()) as graph:
        sample.run()
    yield from repeated("graph replay", graph.replay)


def _spoil(results: tuple[torch.Tensor, ...]) -> None:
    for result in results:
        result.fill_(torch.nan)


@contextmanager
def _filled(tensors: list[torch.Tensor], padding: int) -> Iterator[None]:
    """Capture on an empty batch, as vLLM does, so that a value frozen into the graph would show."""
    saved = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(padding)
    yield
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.copy_(values)


OPERATIONS: dict[str, Callable[[Check], Outcomes]] = {
    "attention": _attention,
    "write": _write,
    "merge": _merge,
}
