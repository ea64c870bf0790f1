"""The kinds of load, and vLLM's own serving benchmark, which sends them."""

import io
import os
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from ascend_attn_bench.comparison.server import HOST, Server

# By the benchmark's names for them
METRICS = {
    "median_ttft_ms": "first token, ms",
    "median_tpot_ms": "each further token, ms",
    "output_throughput": "tokens a second",
}


class Load(NamedTuple):
    name: str
    requests: int
    at_once: int
    prefix: int  # tokens that all requests share
    prompt: int  # tokens after those
    answer: int

    def within(self, longest: int, most: int | None) -> "Load":
        """Shrunk to requests of `longest` tokens, and to the `most` requests."""
        share = min(0.9 * longest / (self.prefix + self.prompt + self.answer), 1)
        lengths = (int(self.prefix * share), *(max(int(n * share), 2) for n in self[4:]))
        requests = min(self.requests, most or self.requests)
        return Load(self.name, requests, min(self.at_once, requests), *lengths)

    def __str__(self) -> str:
        prompt = f"{self.prefix} shared + {self.prompt}" if self.prefix else self.prompt
        return (
            f"{self.name}: {self.requests} requests, {self.at_once} at once, "
            f"of {prompt} tokens in and {self.answer} out"
        )


LOADS = (
    Load("short chats", 128, 64, 0, 256, 256),
    Load("long prompts", 16, 8, 0, 8192, 64),
    Load("shared prefix", 128, 64, 8192, 128, 128),
)


def drive(server: Server, load: Load, seed: int, client: Sequence[str]) -> dict[str, float]:
    """One seed gives each server the same prompts. `client` has the flags of the tokenizer."""
    flags = {
        "base-url": server.url,
        "dataset-name": "random",
        "num-prompts": load.requests,
        "max-concurrency": load.at_once,
        "random-prefix-len": load.prefix,
        "random-input-len": load.prompt,
        "random-output-len": load.answer,
        "seed": seed,
        "temperature": 0,
        "ready-check-timeout-sec": 0,
    }
    words = [*client, "--disable-tqdm", *(f"--{name}={value}" for name, value in flags.items())]
    # The client needs no platform, and must send neither the user's key nor anything to a proxy.
    settings = {"VLLM_PLUGINS": "", "VLLM_LOGGING_LEVEL": "ERROR", "OPENAI_API_KEY": server.key}
    with (
        patch.dict(os.environ, settings, no_proxy=HOST),
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        from vllm.benchmarks import serve
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = FlexibleArgumentParser()
        serve.add_cli_args(parser)
        result = serve.main(parser.parse_args([*words, "--save-detailed"]))
    if result["failed"]:
        cause = next(filter(None, result["errors"]), "").strip().rpartition("\n")[2]
        raise RuntimeError(f"{result['failed']} requests of the {load.name} failed: {cause}")
    return {name: result[name] for name in METRICS}
