"""An accelerator's runtime for the stopwatch, whose events report scripted times."""

import itertools
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from ascend_attn.runtime import device_type
from ascend_attn_bench.benchmark import stopwatch
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.shapes import Deployment

LAYERS = 2

interpreted = pytest.mark.skipif(device_type() != "cpu", reason="runs kernels on CPU tensors")


def workload(shape, batch, operation="attend", **deployment):
    return Workload("test/0", shape.on_rank(Deployment(**deployment)), batch, operation)


def fake_stopwatch(monkeypatch, milliseconds=(1.0,), log=None):
    """A stopwatch on CPU tensors. `log` gets a word for each thing that it does to the device."""
    log, times = [] if log is None else log, itertools.cycle(milliseconds)
    event = SimpleNamespace(record=lambda: log.append("event"), elapsed_time=lambda _: next(times))
    runtime = SimpleNamespace(
        Event=lambda enable_timing: event,
        synchronize=lambda: log.append("wait"),
        empty_cache=lambda: None,
    )
    for name, value in {"FLUSH_BYTES": 1 << 14, "MAX_LAYERS": LAYERS, "SAMPLES": (3, 3)}.items():
        monkeypatch.setattr(stopwatch, name, value)
    with patch("torch.get_device_module", lambda _: runtime):
        clock = stopwatch.Stopwatch("cpu")
    clock.flush = SimpleNamespace(zero_=lambda: log.append("flush"))
    log.clear()
    return clock
