import ast
import inspect
import math
import runpy
import shutil
from functools import partial

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import masked_last, next_token_loss
from maskedlayers.models import GPT, Seq2Seq, SequenceEncoder
from tests.calling.batches import GAPS, packed
from tests.cases import MASKS, close, each_document

PACKED, SIZES = packed(), {"num_heads": 2, "num_layers": 1}
both = pytest.mark.parametrize("kind", [GPT, SequenceEncoder])


@both
def test_the_limit_counts_real_tokens(kind, path):
    model, tokens = kind(9, 8, num_heads=2, num_layers=1, max_length=4), torch.ones(1, 9).long()
    assert model(tokens, ml.lengths_to_mask([4], 9, side="left")).isfinite().all()
    with pytest.raises(ValueError, match=r"\(got 6\) than max_length=4"):
        model(tokens, ml.lengths_to_mask([6], 9))


@both
@pytest.mark.parametrize("token", [-1, 9])
def test_a_real_id_outside_the_vocabulary_is_refused(kind, token):
    with pytest.raises(ValueError, match=rf"from 0 to 8 \(got {token}\)"):
        kind(9, 8, num_heads=2, num_layers=1)(torch.tensor([[1, token]]))


@both
def test_a_copied_file_works_and_imports_only_public_names(kind, tmp_path):
    file = shutil.copy(inspect.getfile(kind), tmp_path)
    public = {"maskedlayers": ml.__all__, "maskedlayers.functional": ml.functional.__all__}
    for node in ast.parse(inspect.getsource(inspect.getmodule(kind))).body:
        if isinstance(node, ast.ImportFrom) and node.module not in ("torch", "typing"):
            assert {name.name for name in node.names} <= set(public[node.module])
    model, copied = (
        k(9, 8, num_heads=2, num_layers=1) for k in (kind, runpy.run_path(file)[kind.__name__])
    )
    copied.load_state_dict(model.state_dict())
    close(copied(torch.tensor([[1, 2]])), model(torch.tensor([[1, 2]])), 0)


@pytest.mark.parametrize(("vocab", "dim", "layers"), [(12, 64, 2), (65, 256, 4), (5000, 768, 1)])
def test_the_first_loss_is_near_uniform(vocab, dim, layers):
    model, tokens = GPT(vocab, dim, num_heads=4, num_layers=layers), torch.randint(vocab, (8, 32))
    assert next_token_loss(model(tokens), tokens).item() == pytest.approx(math.log(vocab), abs=0.3)


def test_last_only_gives_the_last_real_tokens_logits(path):
    model, mask = GPT(9, 8, num_heads=2, num_layers=1), MASKS["holes"]
    tokens = torch.randint(9, mask.shape)
    close(model(tokens, mask, last_only=True), masked_last(model(tokens, mask), mask), 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_gpts_loss_takes_a_reduction_but_only_with_targets(reduction):
    model, (tokens, mask) = GPT(9, 8, num_heads=2, num_layers=1), ml.pad_batch([[1, 2, 3], [4, 5]])
    options = {"target_mask": tokens != 3, "reduction": reduction}
    close(
        model(tokens, mask, **options),
        next_token_loss(model(tokens, mask), tokens, mask, **options),
    )
    with pytest.raises(ValueError, match="pass target_mask=mask"):
        model(tokens, mask, reduction=reduction)


def test_the_encoder_takes_another_pool():
    model = SequenceEncoder(9, 8, num_heads=2, num_layers=1, pool=ml.MaskedMaxPool())
    tokens = torch.randint(9, (2, 5))
    close(model(tokens), model.encode(tokens).amax(1), 0)
    for wrong in ("max", ml.MaskedMaxPool):
        with pytest.raises(TypeError, match="MaskedPool"):
            SequenceEncoder(9, 8, num_heads=2, num_layers=1, pool=wrong)


def test_encode_gives_what_the_head_reads_whole_and_in_chunks():
    model, cache = GPT(11, 8, num_heads=2, num_layers=2), ml.KVCache()
    tokens, mask = ml.pad_batch([[1, 2, 3, 4], [5, 6]], side="left")
    hidden = model.encode(tokens, mask)
    close(model.embedding.logits(hidden, mask), model(tokens, mask))
    chunks = zip(tokens.split(3, 1), mask.split(3, 1), strict=True)
    close(torch.cat([model.encode(*chunk, cache=cache) for chunk in chunks], 1), hidden)


class Doubling(GPT):
    def encode(self, tokens, mask=None):
        return 2 * super().encode(tokens, mask)


class DoublingChunks(GPT):
    def encode(self, tokens, mask=None, *, cache=None):
        return 2 * super().encode(tokens, mask, cache=cache)


@pytest.mark.parametrize("kind", [Doubling, DoublingChunks])
@pytest.mark.parametrize("batch", [ml.pad_batch, ml.pack_batch])
def test_a_gpts_logits_come_from_its_encode(kind, batch):
    model, plain = (each(11, 8, num_heads=2, num_layers=1) for each in (kind, GPT))
    plain.load_state_dict(model.state_dict())
    given = batch([[1, 2, 3], [4]])
    close(model(*given), 2 * plain(*given))


def test_an_encode_must_take_a_cache_only_to_be_used_with_one():
    tokens, cache = torch.tensor([[1, 2, 3]]), ml.KVCache()
    model = DoublingChunks(11, 8, num_heads=2, num_layers=1)
    close(torch.cat([model(each, cache=cache) for each in tokens.split(2, 1)], 1), model(tokens))
    with pytest.raises(TypeError, match=r"encode\(\) got an unexpected keyword argument 'cache'"):
        Doubling(11, 8, num_heads=2, num_layers=1)(tokens, cache=ml.KVCache())


def test_generate_refuses_an_assigned_encode_that_forgets_the_past():
    model = GPT(11, 8, num_heads=2, num_layers=1)
    model.encode = lambda *args, **kwargs: GPT.encode(model, *args, **kwargs).cumsum(1)
    with pytest.raises(ValueError, match="forgets the past"):
        ml.generate(model, torch.tensor([[1, 2, 3]]), max_new_tokens=4)


class DropsFirst(ml.MaskedLayer):
    def forward(self, x, mask=None, *, cache=None):
        return ml.zero_padding(x, self.output_mask(ml.as_mask(mask, x)))

    def output_mask(self, mask):
        return mask & (ml.token_positions(mask) > 0)


def down_and_up():
    double = nn.Upsample(scale_factor=2)
    up = ml.Sequencewise(double, channels_first=True, output_length=lambda n: 2 * n)
    return [ml.MaskedAvgPool1d(2), up]


MOVES = {"drops": lambda: [DropsFirst()], "down and up": down_and_up}
each_move = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)


@each_move
@pytest.mark.parametrize("mask", [ml.lengths_to_mask([8, 5, 3], side="left"), PACKED])
def test_an_encoder_whose_layers_move_the_tokens_is_the_stack_of_its_parts(move, mask):
    model, tokens = SequenceEncoder(11, 8, **SIZES), torch.randint(11, mask.shape)
    model.layers.extend(move())
    stack = ml.MaskedSequential(model.embedding, model.layers, model.pool)
    close(model(tokens, mask), stack(tokens, mask))


@each_move
@pytest.mark.parametrize("how", ["subclass", "assigned"])
def test_such_layers_are_refused_beside_an_encode_of_ones_own(move, how):
    class Passing(SequenceEncoder):
        def encode(self, tokens, mask=None):
            return super().encode(tokens, mask)

    class Pooling(Passing):
        def forward(self, tokens, mask=None):
            return self.pool(self.encode(tokens, mask), self.layers.output_mask(mask))

    model = (Passing if how == "subclass" else SequenceEncoder)(11, 8, **SIZES)
    if how == "assigned":
        model.encode = partial(SequenceEncoder.encode, model)
    mask = ml.lengths_to_mask([8, 5, 3], side="left")
    tokens, plain = torch.randint(11, mask.shape), SequenceEncoder(11, 8, **SIZES)
    assert model(tokens, mask).shape == (3, 8)
    model.layers.extend(move())
    with pytest.raises(ValueError, match="Override `forward` too"):
        model(tokens, mask)
    plain.layers.extend(move())
    expected, plain.__class__ = plain(tokens, mask), Pooling
    close(plain(tokens, mask), expected)


@each_move
@pytest.mark.parametrize("where", ["layers", "encoder", "decoder"])
def test_a_language_model_whose_layers_move_the_tokens_is_refused_but_encodes(move, where):
    model = (GPT if where == "layers" else Seq2Seq)(11, 8, **SIZES)
    getattr(model, where).extend(move())
    mask = ml.lengths_to_mask([8, 5, 3])
    tokens = torch.randint(11, mask.shape)
    context = {} if where == "layers" else {"context": tokens, "context_mask": mask}
    with pytest.raises(ValueError, match="in a Residual"):
        model(tokens, mask, **context)
    assert model.encode(tokens, mask).shape == (3, 8, 8)


def test_a_copy_that_is_saved_beside_the_original_is_the_users_code():
    source, embedded = inspect.getsource(ml.models.encoder), "self.embedding(tokens, layout)"
    names = {"__name__": "maskedlayers.models.my_encoder"}
    exec(source.replace(embedded, f"{embedded}.cumsum(1)"), names)
    model, tokens = names["SequenceEncoder"](11, 8, **SIZES), torch.randint(11, GAPS.shape)
    close(model(tokens, PACKED), each_document(model, tokens, GAPS))
