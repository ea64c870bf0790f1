"""A launch's time on an Ascend chip, estimated from its scheduled program."""

from ascend_attn_bench.estimate.hardware import ceilings
from ascend_attn_bench.estimate.model import Estimate, copy_time_us, estimate

__all__ = ["Estimate", "ceilings", "copy_time_us", "estimate"]
