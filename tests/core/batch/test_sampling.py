"""`BalancedSampler` deals out what torch's sampler draws."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import maskedlayers as ml


def steps_of(kind, lengths, ranks, batch_size, epoch=0, **options):
    """For each step, each rank's batch."""
    sizes = (batch_size,) if kind is ml.BalancedSampler else ()
    samplers = [kind(lengths, *sizes, num_replicas=ranks, rank=r, **options) for r in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert len(list(sampler)) == len(sampler)
    indices = range(len(lengths))
    loaders = [DataLoader(indices, batch_size, sampler=s, collate_fn=list) for s in samplers]
    return list(zip(*loaders, strict=True))


@pytest.mark.parametrize("count", [0, 2, 24, 41])
@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True, "seed": 3, "epoch": 2}, {"shuffle": False}], ids=str
)
def test_each_step_has_torchs_sequences_and_each_rank_as_many(count, options):
    lengths = torch.randint(0, 50, (count,)).tolist()
    ours, torchs = (
        [
            (sorted(index for batch in step for index in batch), [*map(len, step)])
            for step in steps_of(kind, lengths, 3, 4, **options)
        ]
        for kind in (ml.BalancedSampler, DistributedSampler)
    )
    assert ours == torchs


def test_the_mean_rank_has_nearly_the_tokens_of_the_fullest():
    def busy_share(kind):
        tokens = lengths[torch.tensor(steps_of(kind, lengths, 64, 8))].sum(2)
        return tokens.mean(1).sum() / tokens.amax(1).sum()

    lengths = torch.empty(64 * 8 * 5).log_normal_(6, 0.8).ceil().clamp(max=2048)
    assert busy_share(DistributedSampler) < 0.7 and busy_share(ml.BalancedSampler) > 0.97


def test_it_deals_only_the_steps_that_are_asked_for(monkeypatch):
    sampler, dealt = ml.BalancedSampler(range(1000), 2, num_replicas=4, rank=0), []
    monkeypatch.setattr(sampler, "_own_share", lambda step: dealt.append(step) or step[:2])
    next(iter(sampler))
    assert len(dealt) == 1


@pytest.mark.parametrize(
    "bad", [7, ["a"], [[1, 2], [3]], torch.ones(3, 2), [{"ids": 1}], [2, -1], [torch.nan], None]
)
def test_lengths_must_be_one_number_for_each_sequence(bad):
    with pytest.raises(ValueError, match="one number for each sequence"):
        ml.BalancedSampler(bad, 2, num_replicas=2, rank=0)
