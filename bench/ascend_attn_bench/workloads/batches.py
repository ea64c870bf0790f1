"""The lengths of the requests in one step."""

import random
from dataclasses import dataclass

from ascend_attn.samples import Request


@dataclass(frozen=True)
class Batch:
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]  # the new tokens included
    prefix: int = 0  # leading tokens that the requests of a group have in common
    groups: int = 1  # request i belongs to group i % groups

    def __post_init__(self) -> None:
        for queries, keys in self.requests:
            if queries > keys:
                raise ValueError(f"a context of {keys} tokens cannot hold {queries} new tokens")

    @property
    def requests(self) -> list[tuple[int, int]]:
        return list(zip(self.q_lens, self.kv_lens, strict=True))

    def as_requests(self, page_size: int) -> list[Request]:
        """Only whole pages are shared."""
        pages = self.prefix // page_size if page_size else 0
        rows = enumerate(self.requests)
        return [Request(*lengths, (row % self.groups,) * pages, row) for row, lengths in rows]

    @property
    def rows(self) -> int:
        return len(self.q_lens)

    @property
    def tokens(self) -> int:
        return sum(self.q_lens)

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(self.q_lens + other.q_lens, self.kv_lens + other.kv_lens)


def uniform(requests: int, context: int, queries: int = 1) -> Batch:
    return Batch((queries,) * requests, (context,) * requests)


def prefill(tokens: int, requests: int = 1) -> Batch:
    return uniform(requests, tokens, tokens)


def long_tailed(requests: int, longest: int) -> Batch:
    """Decode, with contexts that follow Zipf's law: the n-th longest has `longest / n` tokens."""
    contexts = [max(longest // rank, 1) for rank in range(1, requests + 1)]
    random.Random(0).shuffle(contexts)
    return Batch((1,) * requests, tuple(contexts))


def speculation(requests: int, context: int, drafts: int = 4) -> Batch:
    """Each request verifies its own number of draft tokens, from none to `drafts`."""
    return Batch(tuple(1 + 3 * i % (drafts + 1) for i in range(requests)), (context,) * requests)


def shared_prefix(requests: int, prefix: int, suffix: int, groups: int = 1) -> Batch:
    return Batch((1,) * requests, (prefix + suffix,) * requests, prefix, groups)
