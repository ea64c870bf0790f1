"""ascend-attn, called as the backend calls it: checked once, with a plan refreshed beforehand."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ascend_attn.repeats import Repeats
from ascend_attn.tiling.tiling import Tiling
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.workloads.catalog import Workload
from ascend_attn_bench.workloads.inputs import Inputs


def calls(workload: Workload, inputs: Inputs, tiling: Tiling | None = None) -> list[Call]:
    if workload.operation == "write":
        return [_repeated(inputs.write, inputs)]
    plan = inputs.plan(share_prefixes=workload.share_prefixes, tiling=tiling)
    if workload.operation == "plan":
        return [Call(partial(inputs.refresh, plan))]
    attend = partial(inputs.attend, plan)
    return [_repeated(attend, inputs) if inputs.geometry.paged else Call(attend)]


def _repeated(call: Callable[[], object], inputs: Inputs) -> Call:
    repeats, tokens = Repeats(), len(inputs.out)

    def run() -> Tensor:
        repeats.run("call", call, None, tokens)
        return inputs.out

    return Call(run)
