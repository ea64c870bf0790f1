"""Chooses between measuring and estimating."""

import argparse
import itertools
from collections.abc import Sequence

from ascend_attn.arguments import check_chip_reads
from ascend_attn.chips import CHIPS, chip_named, current_chip
from ascend_attn.runtime import device_type
from ascend_attn.samples import Layer
from ascend_attn_bench.benchmark.estimator import Estimator, VendorEstimator
from ascend_attn_bench.benchmark.stopwatch import Stopwatch
from ascend_attn_bench.benchmark.timing import Clock


def add_chip_argument(parser: argparse.ArgumentParser) -> None:
    meaning = f"with no NPU, the chips to estimate for: {', '.join(CHIPS)}"
    parser.add_argument("--chip", action="extend", nargs="+", metavar="NAME", help=meaning)


def clocks_for(
    names: Sequence[str] | None, layers: Sequence[Layer], vendor: bool = False
) -> list[Clock]:
    """The accelerator at hand or, with none, our model of each chip named, and the vendor's."""
    if (names or vendor) and device_type() != "cpu":
        flag = "--chip" if names else "--vendor"
        raise ValueError(
            f"{flag} asks for an estimate: set TRITON_INTERPRET=1 to ignore the device"
        )
    chips = dict.fromkeys(map(chip_named, names)) if names else [current_chip()]
    for chip, layer in itertools.product(chips, layers):
        check_chip_reads(layer.geometry.kv_dtype, chip)
    if device_type() != "cpu":
        return [Stopwatch(device_type())]
    models = (Estimator, VendorEstimator) if vendor else (Estimator,)
    return [model(chip) for chip in chips for model in models]
