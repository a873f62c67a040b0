"""Users' classes in their less usual forms: mixins, overrides, wrappers and other signatures."""

import copy
import io
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import maskedlayers as ml
from maskedlayers.functional import masked_mean
from maskedlayers.models import GPT, Seq2Seq, SequenceEncoder
from maskedlayers.testing import check_causal
from tests.cases import DOCUMENTS, MASKS, RunningSum, alone, close, each_document

HOLES, GAPS = MASKS["holes"], DOCUMENTS["gaps"]
PACKED, SIZES = ml.Layout(GAPS != 0, documents=GAPS), {"num_heads": 2, "num_layers": 1}


class Empty(ml.MaskedLayer):
    pass


class Doubles(ml.MaskedLayer):
    def forward(self, x, mask=None, **options):
        return 2 * super().forward(x, mask, **options)


def in_chunks(layer, x, **inputs):
    cache = ml.KVCache()
    return torch.cat([layer(chunk, cache=cache, **inputs) for chunk in x.split(3, 1)], 1)


class Capped(ml.TokenEmbedding):
    def logits(self, x, mask=None):
        return super().logits(x, mask).tanh()


class EmptyFirst(Empty, ml.TokenEmbedding):
    pass


@pytest.mark.parametrize("kind", [Capped, EmptyFirst])
def test_a_gpt_with_a_users_embedding_is_right_on_documents(kind):
    model, tokens = GPT(11, 8, **SIZES), torch.randint(11, GAPS.shape)
    model.embedding = kind(11, 8)
    close(model(tokens, PACKED), each_document(model, tokens, GAPS))


def test_an_encode_may_call_its_arguments_context():
    class Renamed(Seq2Seq):
        def encode(self, context, context_mask=None):
            return super().encode(context, context_mask)

    model, tokens = Renamed(11, 8, **SIZES), torch.randint(11, GAPS.shape)
    close(model.encode(tokens, PACKED), Seq2Seq.encode(model, tokens, PACKED))


def test_an_encode_that_is_assigned_to_a_model_gets_a_row_for_each_document():
    model, tokens = SequenceEncoder(11, 8, **SIZES), torch.randint(11, GAPS.shape)
    encode = model.encode
    model.encode = lambda tokens, mask: encode(tokens, mask).cumsum(1)
    close(model(tokens, PACKED), each_document(model, tokens, GAPS))


def test_a_mixin_that_passes_its_keywords_on_takes_what_the_next_base_takes():
    class Block(Doubles, ml.DecoderBlock):
        pass

    block = Block(8, 2, cross_attention=ml.CrossAttention(8, 2))
    x, context = torch.randn(2, 2, 7, 8)
    expected = 2 * ml.DecoderBlock.forward(block, x, context=context)
    close(in_chunks(ml.MaskedSequential(block), x, context=context), expected)


def test_a_mixin_may_refuse_the_cache():
    class Whole:
        takes_cache = False

    class Block(Whole, Doubles, ml.DecoderBlock):
        pass

    with pytest.raises(TypeError, match="takes no cache"):
        in_chunks(ml.MaskedSequential(Block(8, 2)), torch.randn(2, 7, 8))


class MaskThird(ml.MaskedLayer):
    def forward(self, x, state=None, attention_mask=None):
        return ml.zero_padding(x - masked_mean(x, attention_mask)[:, None], attention_mask)


class MaskByKeyword(ml.MaskedLayer):
    def forward(self, x, *, mask=None):
        return ml.zero_padding(x - masked_mean(x, mask)[:, None], mask)


class InPlace(ml.MaskedLayer):
    def forward(self, x, mask=None):
        return x.mul_(2)


class OwnCall(ml.EncoderBlock):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs).cumsum(1)


def patched_wrapper():
    wrapper = checkpoint_wrapper(ml.EncoderBlock(8, 2))
    forward = wrapper.forward
    wrapper.forward = lambda *args: forward(*args).cumsum(1)
    return wrapper


def hooked_inner_wrapper():
    inner = checkpoint_wrapper(ml.EncoderBlock(8, 2))
    inner.register_forward_hook(lambda _, args, out: out.cumsum(1))
    return checkpoint_wrapper(inner)


@pytest.mark.parametrize(
    "make",
    [
        MaskThird,
        MaskByKeyword,
        InPlace,
        lambda: OwnCall(8, 2),
        patched_wrapper,
        hooked_inner_wrapper,
    ],
)
@torch.no_grad()
def test_each_row_of_a_residual_is_as_alone(make):
    layer, x = ml.Residual(make()), torch.randn(5, 7, 8)
    close(layer(x, HOLES), alone(layer, x, HOLES))


def test_a_stack_in_a_stack_may_end_in_scores():
    class Scores(ml.MaskedLayer):
        def forward(self, x, mask=None):
            return x.cumsum(1).sum(-1) * mask

    x = torch.randn(5, 7, 8)
    nested = ml.MaskedSequential(ml.MaskedSequential(nn.Identity(), Scores()))
    close(nested(x, HOLES), Scores()(ml.zero_padding(x, HOLES), HOLES))


class WithUnusedContext(ml.DecoderBlock):
    def forward(self, x, mask=None, *, cache=None, context=None, context_mask=None):
        return super().forward(x, mask)


class KeepsOnlyItsOwnState(RunningSum):
    def __init__(self, *sizes):
        super().__init__()
        self.block = ml.DecoderBlock(*sizes)

    def forward(self, x, mask=None, cache=None):
        return self.block(super().forward(x, mask, cache=cache), mask)


@pytest.mark.parametrize("kind", [WithUnusedContext, KeepsOnlyItsOwnState])
def test_attention_that_is_kept_from_the_cache_is_refused(kind):
    with pytest.raises(TypeError, match=r"CausalSelfAttention '(block.)?attention' was called"):
        in_chunks(kind(8, 2), torch.randn(2, 7, 8))


def test_a_cache_is_found_among_the_positional_arguments():
    with pytest.raises(TypeError, match="without the cache"):
        KeepsOnlyItsOwnState(8, 2)(torch.randn(2, 7, 8), None, ml.KVCache())


def test_a_part_that_runs_on_constants_needs_no_cache_while_the_rule_is_paused():
    class Prompted(ml.MaskedLayer):
        def __init__(self):
            super().__init__()
            self.prompt, self.encoder = torch.randn(1, 5, 8), ml.EncoderBlock(8, 2)

        def forward(self, x, mask=None, *, cache=None):
            with ml.KVCache.paused():
                return x + self.encoder(self.prompt).mean(1)

    layer, x = Prompted(), torch.randn(2, 7, 8)
    close(in_chunks(layer, x), layer(x))


def test_a_layout_does_not_follow_the_mask_that_it_was_read_from(path):
    mask = HOLES.clone()
    layout = ml.as_layout(mask, mask)
    mask.fill_(True)
    assert torch.equal(layout.mask, HOLES)


def test_a_mask_that_we_hand_out_is_saved_and_copied_as_a_plain_tensor():
    mask, file = ml.Layout(HOLES).mask, io.BytesIO()
    torch.save(mask, file)
    file.seek(0)
    close([torch.load(file, weights_only=True), copy.deepcopy(mask)], [HOLES, HOLES], 0)


def test_takes_layout_on_an_instance_is_refused():
    with pytest.raises(TypeError, match="in the body of the class"):
        ml.FeedForward(8).takes_layout = True


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once there")
def test_an_annotation_may_name_what_only_a_type_checker_imports():
    class Typed(ml.TokenEmbedding):
        def forward(self, x: Ids, mask: Real = None, *, cache=None) -> Logits:  # noqa: F821
            return super().forward(x, mask, cache=cache)

    layer, tokens = Typed(11, 11), torch.randint(11, HOLES.shape)
    check_causal(layer, tokens)
    close(ml.MaskedSequential(layer)(tokens, HOLES), layer(tokens, HOLES))
    assert ml.generate(layer, tokens, max_new_tokens=2)[0].shape == (5, 2)
