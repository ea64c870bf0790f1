"""Writes the samples as JSON to the file named by the first argument."""

import json
import os
import sys
from pathlib import Path

from ascend_attn_bench.benchmark.host import stand_in

if __name__ == "__main__":
    os.environ.update(ASCEND_ATTN_BACKEND="triton", ASCEND_ATTN_SELF_CHECK="0", VLLM_CACHE_ROOT=".")
    os.environ["HF_HUB_OFFLINE"] = "1"
    stand_in.install()
    stand_in.adapt_vllm()

    from ascend_attn_bench.benchmark.host.timing import sample_all

    Path(sys.argv[1]).write_text(json.dumps(sample_all()))
