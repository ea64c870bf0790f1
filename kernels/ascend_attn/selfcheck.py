"""Runs the kernel variants of a layer on a scratch cache, and compares them with the reference.

A server calls `prepare` before it takes requests. So a variant that does not fit, or that is
miscompiled, gives way to a safer one and never becomes wrong text.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from ascend_attn.chips import current_chip
from ascend_attn.launch import Launch, intercept
from ascend_attn.layers.geometry import Geometry
from ascend_attn.samples import Arrangement, Layer, MergeSample, Request, Sample, WriteSample
from ascend_attn.samples.tensors import poison
from ascend_attn.telling import long_batches, telling_batch
from ascend_attn.tiling import choice


class SelfCheckError(RuntimeError):
    """A kernel's result differs from the reference, or no variant of it works."""


def check(geometry: Geometry, device: torch.device | str, **options: Any) -> None:
    """Raise SelfCheckError unless a layer's kernels are right. Each variant is checked once.

    `options` are the keyword arguments that the layer passes to its attention call. Only their
    form matters: the values are made up, so that the tolerance holds for every model.
    """
    layer = Layer.of(geometry, **options)
    for trial, subject in _trials(layer):
        _attempt(trial, layer, torch.device(device), True, _in_use(subject))


def prepare(
    layers: Iterable[Layer], device: torch.device | str, compare: bool, log: Callable[[str], None]
) -> int:
    """Settle on variants that compile for all these layers and, with `compare`, are right.

    Plans that are made afterwards use them. Returns the most bytes that Triton's launcher will
    allocate for any of their launches.
    """
    device = torch.empty(0, device=device).device  # in its one spelling
    attempts = [(*each, layer) for layer in dict.fromkeys(layers) for each in _trials(layer)]
    while True:  # from the start, since layers of one geometry share their tiles
        try:
            launcher_bytes = 0
            for trial, subject, layer in attempts:
                used = _attempt(trial, layer, device, compare, _in_use(subject))
                launcher_bytes = max(launcher_bytes, used)
            return launcher_bytes
        except Exception as error:  # each stage of the compiler raises classes of its own
            cause = f"{type(error).__name__}: {error}"
            what = f"{trial.__name__.lstrip('_')} for {layer}"
            if not choice.rule_out(subject, current_chip()):
                raise SelfCheckError(f"no variant of {what} works; the last: {cause}") from error
            log(f"trying a safer variant of {what}, after {cause[:1000]}")


Trial = Callable[[Layer, torch.device], Callable[[], str | None]]


def _trials(layer: Layer) -> Iterator[tuple[Trial, Hashable]]:
    """Each operation of a layer, and the subject under which `choice` knows its variant."""
    g = layer.geometry
    if g.paged and not g.latent:
        yield _reshape_and_cache, choice.subject_of("write", g.kv_heads, g.v_head_dim)
    if layer.lse:  # a layer asks for it in order to merge
        yield _merge_attn_states, choice.subject_of("merge", g.q_heads, g.v_head_dim)
    yield _attention, g


def _in_use(subject: Hashable) -> Hashable:
    if isinstance(subject, Geometry):
        return choice.variant_for(subject, current_chip())
    return choice.budget_for(subject, current_chip())


@functools.cache
def _attempt(
    trial: Trial, layer: Layer, device: torch.device, compare: bool, variant: Hashable
) -> int:
    launcher_bytes = []

    def compile_and_run(launch: Launch) -> None:
        launcher_bytes.append(launch.launcher_bytes())
        if compare:
            run(launch)

    with intercept(compile_and_run) as run:
        fault = trial(layer, device)
    if compare and (wrong := fault()):
        name = trial.__name__.lstrip("_")
        raise SelfCheckError(f"self-check failed: {name} is wrong for {layer}: {wrong}")
    return max(launcher_bytes)


# Each trial launches its kernels, and returns a function that says what is wrong with the result.


def _reshape_and_cache(layer: Layer, device: torch.device) -> Callable[[], str | None]:
    sample = WriteSample(layer.geometry, device=device, **layer.descales())
    sample.run()
    return sample.mismatch


def _merge_attn_states(layer: Layer, device: torch.device) -> Callable[[], str | None]:
    shape = 9, layer.geometry.q_heads, layer.geometry.v_head_dim, layer.geometry.dtype
    samples = [MergeSample(*shape, running_total=each, device=device) for each in (False, True)]
    first, second = (sample.run(return_softmax_lse=True) for sample in samples)
    return lambda: samples[0].mismatch(*first) or samples[1].mismatch(*second)


def _attention(layer: Layer, device: torch.device) -> Callable[[], str | None]:
    subject = layer.geometry, current_chip()
    long = long_batches(*subject) if device.type != "cpu" else ()  # too slow to interpret
    faults = [_attend(layer, batch, device) for batch in (telling_batch(*subject), *long)]
    return lambda: next(filter(None, (fault() for fault in faults)), None)


def _attend(layer: Layer, batch: list[Request], device: torch.device) -> Callable[[], str | None]:
    g, padded = layer.geometry, Arrangement(pad_tokens=3)
    # Sharp weights, so that one wrong page shows even in a long sequence.
    sample = Sample(g, batch, padded, q_gain=2, device=device, **layer.options())
    out = poison(*sample.q.shape[:2], g.v_head_dim, dtype=g.dtype).to(device)
    result = sample.run(out=out, plan=sample.plan(), return_softmax_lse=layer.lse)
    return lambda: sample.mismatch(out, result[1] if layer.lse else None)
