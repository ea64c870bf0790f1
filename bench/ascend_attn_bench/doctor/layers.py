"""Builds a model as an Ascend worker would, with no weights and no device, and sorts its layers.

The rules are serving's own: vllm-ascend's selector, and our plugin on top of it. It replaces
torch-npu for good, so it belongs in a process of its own.
"""

from collections import Counter
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from ascend_attn_bench.benchmark.host import stand_in
from ascend_attn_vllm.selection import BACK_TO_STOCK

TAKEN, LEFT, REFUSED = "taken", "left to stock", "refused"
Line = tuple[str, str, str]  # how many layers, what becomes of them, and what they are or why


def sort_layers(words: list[str]) -> list[Line]:
    """`words` are the model and any options of `vllm serve`."""
    stand_in.install()
    stand_in.adapt_vllm()
    stand_in.put_npu_tensors_on("meta")
    return _sort(words)


def _sort(words: list[str]) -> list[Line]:
    try:
        config = _build(words)
    except ValueError as error:
        if BACK_TO_STOCK not in str(error):
            raise
        return [("the model", REFUSED, str(error))]

    from ascend_attn_vllm import startup
    from ascend_attn_vllm.ascend import handover

    ours, handed = startup.our_layers(config), handover.layers_of(config)
    verdicts = Counter(
        _taken(layer, config, name in handed) if name in ours else (LEFT, _why_left(layer))
        for name, layer in startup.all_layers(config).items()
    )
    lines = [(f"{n} layer{'s' * (n > 1)}", *verdict) for verdict, n in verdicts.items()]
    if config.model_config.is_multimodal_model:
        lines.append(("encoders", LEFT, "those for images and audio go through no backend"))
    try:
        startup.announce(config)
    except RuntimeError as error:
        lines.append(("the model", REFUSED, str(error)))
    return lines


def _taken(layer: Any, config: Any, handed: bool) -> tuple[str, str]:
    from ascend_attn.chips import current_chip
    from ascend_attn.tiling.choice import is_tuned
    from ascend_attn_vllm.plans import first_geometry, kind_of

    try:
        geometry = first_geometry(layer, config)
    except ValueError as error:
        return REFUSED, str(error.__cause__)
    kind = kind_of(layer, geometry)
    if getattr(config.quant_config, "enable_c8_quant", False):  # its scales come with the weights
        kind = replace(kind, scales=("channel", "channel"))
    tiles = "tuned" if is_tuned(geometry, current_chip()) else "built-in"
    return TAKEN, f"{kind}, with {tiles} tiles{' and prefill by CANN' * handed}"


def _why_left(layer: Any) -> str:
    backend = layer.get_attn_backend()
    if backend.is_ssm():
        why = "they are recurrent"
    elif backend.is_sparse() or getattr(layer, "use_sparse", False):
        why = "their attention is sparse"
    else:
        why = "we do not replace their backend"
    return f"{why} ({backend.__name__})"


def _build(words: list[str]) -> Any:
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.utils.torch_utils import set_default_torch_dtype

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))
    # The server's own flags, such as its port, mean nothing here. Nor do the host's devices.
    arguments, _ = parser.parse_known_args(["--model", *words, "--distributed-executor-backend=mp"])
    config = EngineArgs.from_cli_args(arguments).create_engine_config()
    with set_current_vllm_config(config):
        _become_first_worker(config)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
    return config


def _become_first_worker(config: Any) -> None:
    """Of process groups that have no other members, and open no socket."""
    import torch.distributed as distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm_ascend.worker.worker import NPUWorker

    ranks = config.parallel_config.world_size
    stand_in.make_groups_of("fake")
    distributed.init_process_group(rank=0, world_size=ranks, store=FakeStore())
    with (  # both would wait for word from the others
        patch.object(MessageQueue, "create_from_process_group"),
        patch("vllm.distributed.parallel_state._node_count", return_value=1),
    ):
        NPUWorker(config, 0, 0, "unused")._init_worker_distributed_environment()
