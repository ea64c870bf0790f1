"""Serve a model with stock attention and then with ours, and compare their speed and answers.

Any other flag goes to `vllm serve`.
"""

import argparse
import os
import re
import secrets
import shlex
import signal
import sys
from collections.abc import Mapping
from functools import partial

from ascend_attn.runtime import device_type
from ascend_attn.tiling import choice
from ascend_attn_bench.cli.flags import output_file, positive
from ascend_attn_bench.comparison.agreement import answers
from ascend_attn_bench.comparison.load import LOADS, drive
from ascend_attn_bench.comparison.report import Comparison, Side
from ascend_attn_bench.comparison.server import CannotStart, serving
from ascend_attn_bench.output.machine import anonymous, describe_machine, model_label
from ascend_attn_bench.output.table import markdown_table, markdown_text, table
from ascend_attn_vllm import selection

PASSES_FLAGS_ON = True
_OURS_TO_SET = re.compile(r"--(host|port|uds|api.key|ssl.[\w-]+|headless|root.path)(?==|$)")
_SMALL = 2, 64  # requests and tokens, for the interpreter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="as for `vllm serve`")
    add("--repeats", type=positive, default=3, metavar="N", help="runs of each load (3)")
    add("--requests", type=positive, metavar="N", help="the most in a run (128; 2 on a CPU)")
    add("--tokens", type=positive, metavar="N", help="the most in a request (9K; 64 on a CPU)")
    add("--json", type=output_file, metavar="FILE", help="write every run")
    add("--markdown", type=output_file, metavar="FILE", help="write the report")
    add("--plot", type=output_file, metavar="FILE", help="draw it")


def run(args: argparse.Namespace) -> int:
    _check(args)
    for each in signal.SIGTERM, signal.SIGHUP:  # so that the servers are stopped, as on Ctrl-C
        signal.signal(each, signal.default_int_handler)
    stock = {name: value for name, value in os.environ.items() if name != selection.VARIABLE}
    ours, note = {**stock, selection.VARIABLE: "triton"}, ""
    measure = partial(_measure, args)
    try:
        first = measure("stock", stock)
    except CannotStart as error:
        note = f"Stock cannot start, so two settings of ours are compared. It said: {error}"
        print(note, file=sys.stderr)
        first = measure("automatic schedule", ours | {choice.VARIABLE: "automatic"})
    second = measure(f"ascend-attn{', prefill by CANN' * selection.stock_prefill()}", ours)

    flags = re.sub(r"(--hf.token[= ])\S+", r"\1...", shlex.join(args.passed_on))
    subject = model_label(args.model), anonymous(flags)
    found = Comparison(describe_machine(), *subject, (first, second), anonymous(note))
    print(found.as_text(table))
    if args.json:
        found.save(args.json)
    if args.markdown:
        args.markdown.write_text(found.as_text(markdown_table, markdown_text) + "\n", "utf-8")
    if args.plot:
        found.plot(args.plot)
    return 0


def _check(args: argparse.Namespace) -> None:
    selection.require_series("vllm")
    selection.stock_prefill()
    if found := next(filter(None, map(_OURS_TO_SET.match, args.passed_on)), None):
        raise ValueError(f"leave out {found[0]}: the servers listen on the loopback, for us alone")
    if args.plot:
        from ascend_attn_bench.benchmark import plot  # matplotlib is optional

        plot.require_format(args.plot)


def _measure(args: argparse.Namespace, name: str, environment: Mapping[str, str]) -> Side:
    print(f"{name}: starting its server", file=sys.stderr)
    requests, tokens = _SMALL if device_type() != "npu" else (None, sys.maxsize)
    with serving([args.model, *args.passed_on], environment, secrets.token_hex()) as server:
        model = server.ask("/v1/models")["data"][0]
        longest = min(args.tokens or tokens, model["max_model_len"])
        loads = [load.within(longest, args.requests or requests) for load in LOADS]
        greedy = answers(server, max(loads, key=lambda load: load.prompt))  # also warms up
        client = [f"--model={args.model}", f"--served-model-name={model['id']}"]
        client += _tokenizer_flags(args.passed_on)
        runs = {}
        for number, load in enumerate(loads):
            print(f"{name}: {load}", file=sys.stderr)
            # No seed comes twice, or a run would find its prompts in the prefix cache.
            seeds = range(number, len(loads) * args.repeats, len(loads))
            runs[load] = [drive(server, load, seed, client) for seed in seeds]
    return Side(name, runs, greedy)


def _tokenizer_flags(words: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--tokenizer")
    parser.add_argument("--tokenizer-mode", "--tokenizer_mode")
    parser.add_argument("--trust-remote-code", "--trust_remote_code", action="store_true")
    given = vars(parser.parse_known_args(words)[0])
    flags = {f"--{name.replace('_', '-')}": value for name, value in given.items() if value}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]
