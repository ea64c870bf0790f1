"""How far two servers agree, on greedy answers to the same prompts."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ascend_attn_bench.comparison.load import Load
from ascend_attn_bench.comparison.server import Server

# Real text, on which a model is sure enough that rounding seldom changes its choice
_OPENINGS = (
    "The three states of matter are",
    "def is_prime(number):",
    "To boil an egg, first",
    "The planets, in order from the Sun, are",
)
_ANSWER = 32  # tokens, at most
Answer = list[tuple[str, float]]  # each token, with its log-probability


class Agreement(NamedTuple):
    tokens: int
    same: int  # that both chose, before an answer's first difference
    mean_difference: float | None  # of the log-probabilities of those
    largest_difference: float | None


def answers(server: Server, load: Load) -> list[Answer]:
    """To the openings alone, and to one behind a long text."""
    counting = "".join(f"After {n} comes {n + 1}. " for n in range(load.prompt // 4 + 1))
    reply = server.ask(
        "/v1/completions",
        prompt=[*_OPENINGS, counting + _OPENINGS[0]],
        truncate_prompt_tokens=load.prompt,
        max_tokens=min(load.answer, _ANSWER),
        temperature=0,
        ignore_eos=True,
        logprobs=0,
        return_tokens_as_token_ids=True,
    )
    each = (choice["logprobs"] for choice in reply["choices"])
    return [list(zip(found["tokens"], found["token_logprobs"], strict=True)) for found in each]


def agreement(first: Sequence[Answer], second: Sequence[Answer]) -> Agreement:
    """Once two answers differ, their later tokens have different contexts, and do not count."""
    differences = [
        abs(one[1] - other[1])
        for pair in zip(first, second, strict=True)
        for one, other in itertools.takewhile(lambda p: p[0][0] == p[1][0], zip(*pair, strict=True))
    ]
    mean = statistics.fmean(differences) if differences else None
    return Agreement(sum(map(len, first)), len(differences), mean, max(differences, default=None))
