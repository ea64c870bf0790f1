"""Random batches whose answers are known, for the tests, the self-check and `ascend-attn check`.

Values are unit normal and pages are shuffled. All memory that a call must not use holds NaN
(127 in int8), so a stray read spoils the result.
"""

from ascend_attn.samples.batch import Arrangement, Request
from ascend_attn.samples.compare import TOLERANCE, mismatch
from ascend_attn.samples.layer import Layer
from ascend_attn.samples.layouts import LAYOUTS
from ascend_attn.samples.merge import MergeSample
from ascend_attn.samples.sample import Sample
from ascend_attn.samples.write import WriteSample

__all__ = [
    "LAYOUTS",
    "TOLERANCE",
    "Arrangement",
    "Layer",
    "MergeSample",
    "Request",
    "Sample",
    "WriteSample",
    "mismatch",
]
