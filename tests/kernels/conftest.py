import pytest

from ascend_attn import Plan
from ascend_attn.runtime import device_type
from tests.kernels.memory_check import MemoryCheck

# The buffers of a plan that hold values from the start. Each refresh must rewrite what it needs
# of the others.
INITIALISED = ("members", "positions", "requests", "ramp")


@pytest.fixture(autouse=True)
def memory_check(monkeypatch):
    """In the interpreter, every launch of every kernel test runs under the memory check."""
    if device_type() != "cpu":
        yield None
        return
    from ascend_attn.interpreter import watch

    check, refresh = MemoryCheck(), Plan.refresh

    def refresh_from_nothing(plan, *batch, **named):
        for name, buffer in (plan.buffers._asdict() | {"counts": plan._counts}).items():
            if name not in INITIALISED and not buffer.is_meta:
                check.treat_as_unwritten(buffer)
        refresh(plan, *batch, **named)

    monkeypatch.setattr(Plan, "refresh", refresh_from_nothing)
    with watch(check):
        yield check
