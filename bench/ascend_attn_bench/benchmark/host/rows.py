"""The host's cost of a step, as rows."""

import statistics
import sys

from ascend_attn_bench.benchmark import host
from ascend_attn_bench.benchmark.results import OURS, Failure, Results, Row
from ascend_attn_bench.benchmark.targets import host_verdicts

HOST = "host"  # the family of these workloads


def host_rows(results: Results) -> None:
    print("Host: timing a step beside stock vllm-ascend", file=sys.stderr)
    try:
        samples = host.measure()
    except ImportError as error:
        print(f"Host times are left out: {error}", file=sys.stderr)
        return
    except RuntimeError as error:  # the other rows took minutes, and must still be shown
        results.failures.append(Failure(HOST, OURS, "Host", "", str(error)))
        return
    for workload, implementation, times in samples:
        low, median, high = statistics.quantiles(times, method="inclusive")
        row = Row(workload, implementation, median, "measured", HOST, "Host", spread_us=high - low)
        results.rows.append(row)
    results.targets += host_verdicts([row for row in results.rows if row.mode == HOST])
