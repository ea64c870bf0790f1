"""A repair to vllm-ascend's block tables."""

import functools
from typing import Any

from vllm_ascend.worker.v2.block_table import AscendBlockTables


@functools.cache
def stay_inside_block_tables() -> None:
    """In a FULL graph, the runner gives a mixed batch's padding a row of its own.

    With `max_num_seqs` requests in the batch, it would clear that row past the table's end.
    """
    gather = AscendBlockTables.gather_block_tables

    def gather_inside(tables: Any, idx_mapping: Any, num_reqs_padded: int, **options: Any) -> Any:
        rows = len(options["out"][0]) if options.get("out") else tables.max_num_reqs
        return gather(tables, idx_mapping, min(num_reqs_padded, rows), **options)

    AscendBlockTables.gather_block_tables = gather_inside
