"""Workers for `--worker-cls`."""

from contextlib import ExitStack

from ascend_attn import Plan
from ascend_attn.device.attend.kernel import attend_kernel
from ascend_attn.launch import intercept
from ascend_attn.pieces import pieces
from ascend_attn_vllm.cpu.graph import Graph
from ascend_attn_vllm.cpu.worker import InterpreterWorker


class SharingWorker(InterpreterWorker):
    """Prints, at each replay, which tokens read pages together."""

    def init_device(self):
        super().init_device()
        refresh, replay = Plan.refresh, Graph.replay

        def remember(plan, *batch, **options):
            self.plan = plan
            refresh(plan, *batch, **options)

        def report(graph):
            groups = {piece.tokens for piece in pieces(self.plan) if len(piece.tokens) > 1}
            print("replayed with groups", sorted(groups), flush=True)
            replay(graph)

        Plan.refresh, Graph.replay = remember, report


class CrampedWorker(InterpreterWorker):
    """On rank 1, attention with tall tiles does not compile."""

    def init_device(self):
        super().init_device()

        def refuse_tall_tiles(launch):
            if launch.kernel is attend_kernel and launch.args[-1].tiles[-1].rows > 16:
                raise RuntimeError("ub overflow")
            launch.run()

        if self.rank == 1:
            self.interception = ExitStack()
            self.interception.enter_context(intercept(refuse_tall_tiles))
