"""Small models to put a suspect in."""

from torch import nn


class Part(nn.Module):
    """`function(x, mask, inner)` as a module."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x, mask=None):
        return self.function(x, mask, self.inner)


class Model(nn.Module):
    """A suspect among innocent layers."""

    def __init__(self, part):
        super().__init__()
        self.before, self.dropout = nn.Linear(8, 8), nn.Dropout(0.5)
        self.part, self.after = part, nn.Linear(8, 4)

    def forward(self, x, mask=None):
        return self.after(self.dropout(self.part(self.dropout(self.before(x)), mask)))


def channels_first(inner):
    return Part(lambda x, mask, inner: inner(x.mT).mT, inner)
