"""Dealing each step's sequences out among the ranks, so that no rank waits for another."""

import copy
import heapq
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from maskedlayers.core.checks import check_sizes, describe


class BalancedSampler(DistributedSampler[int]):
    """A `DistributedSampler` that gives each rank about the same number of real tokens.

    In each step, the ranks together get exactly the sequences that `DistributedSampler` would give
    them, and each rank gets as many. `lengths` has one number for each sequence of the dataset.
    `batch_size` is that of one rank, and the `DataLoader` must be given the same. The other
    arguments and `set_epoch` are as in torch.

    >>> options = {"batch_size": 2, "num_replicas": 2, "shuffle": False}
    >>> [list(BalancedSampler([9, 1, 8, 2], rank=rank, **options)) for rank in (0, 1)]
    [[0, 1], [2, 3]]
    """

    def __init__(
        self,
        lengths: Sequence[float] | Tensor,
        batch_size: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        check_sizes(batch_size=batch_size)
        self.lengths, self.batch_size = _checked(lengths), batch_size
        super().__init__(self.lengths, num_replicas, rank, shuffle, seed, drop_last)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        everyone = copy.copy(self)  # One rank that takes all the samples sees them in their order.
        everyone.rank, everyone.num_replicas, everyone.num_samples = 0, 1, self.total_size
        order, size = DistributedSampler.__iter__(everyone), self.batch_size * self.num_replicas
        steps = iter(lambda: list(islice(order, size)), [])
        return chain.from_iterable(map(self._own_share, steps))

    def _own_share(self, step: list[int]) -> list[int]:
        """Longest first, each sequence goes to the least loaded rank that still has room."""
        room, own = len(step) // self.num_replicas, []
        ranks = [(0.0, 0, rank) for rank in range(self.num_replicas)]  # Tokens, rows and rank
        for length, index in sorted(zip(self.lengths[step].tolist(), step, strict=True))[::-1]:
            tokens, rows, rank = heapq.heappop(ranks)
            if rank == self.rank:
                own.append(index)
            if rows + 1 < room:
                heapq.heappush(ranks, (tokens + length, rows + 1, rank))
        return own


def _checked(lengths: Sequence[float] | Tensor) -> Tensor:
    problem = "lengths must be one number for each sequence, as in [len(text) for text in texts]"
    try:
        numbers = torch.as_tensor(lengths, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{problem}; got {describe(lengths)} of something else") from error
    if numbers.ndim != 1:
        raise ValueError(f"{problem}; got shape {tuple(numbers.shape)}")
    if (wrong := ~numbers.isfinite() | (numbers < 0)).any():
        raise ValueError(f"{problem}; got a length of {float(numbers[wrong][0]):g}")
    return numbers
