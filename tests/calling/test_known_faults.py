"""Mistakes in users' code that we can know of: each gets the right result, or names its fix."""

import importlib
import inspect
import pkgutil
from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.calling.forwards import is_ours
from maskedlayers.models import GPT, Seq2Seq, SequenceEncoder
from tests.cases import DOCUMENTS, MASKS, Decay, close, each_document, running_sum

HOLES, GAPS, SIZES = MASKS["holes"], DOCUMENTS["gaps"], {"num_heads": 2, "num_layers": 1}
PACKED = ml.Layout(GAPS != 0, documents=GAPS)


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


def test_an_encode_of_ones_own_may_put_the_tokens_back():
    class Restoring(SequenceEncoder):
        def encode(self, tokens, mask=None):
            return super().encode(tokens, mask) + self.embedding(tokens, mask)

    model, tokens = Restoring(11, 8, **SIZES), torch.randint(11, HOLES.shape)
    model.layers.append(DropsFirst())
    close(model(tokens, HOLES), model.pool(model.encode(tokens, HOLES), HOLES))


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


@dataclass
class Batch:
    x: torch.Tensor
    mask: ml.Layout


class TakesBatch(ml.MaskedLayer):
    def forward(self, batch):
        batch = batch if isinstance(batch, dict | UserDict) else vars(batch)
        return running_sum(batch["x"], batch["mask"])


@pytest.mark.parametrize("kind", [dict, UserDict, SimpleNamespace, Batch])
def test_documents_inside_a_batch_are_refused(kind):
    x, layout = ml.pack_batch([torch.ones(2, 1)] * 2)
    with pytest.raises(TypeError, match=r"arguments of their own.*takes_layout"):
        TakesBatch()(kind(x=x, mask=layout))
    assert TakesBatch()(kind(x=x, mask=ml.Layout(layout.mask))).flatten().tolist() == [1, 2, 3, 4]


class LikeTorchsLayer(ml.MaskedLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None):
        return ml.zero_padding(src, ~src_key_padding_mask)


class LikeTorchsAttention(ml.MaskedLayer):
    def forward(self, x, key_padding_mask=None):
        return ml.zero_padding(x, ~key_padding_mask)


@pytest.mark.parametrize("kind", [LikeTorchsLayer, LikeTorchsAttention])
def test_a_stack_refuses_a_mask_that_is_named_for_the_padding(kind):
    layer, x = kind(), torch.randn(5, 7, 8)
    name = list(inspect.signature(layer.forward).parameters)[-1]
    close(layer(x, **{name: ~HOLES}), ml.zero_padding(x, HOLES))
    for build in (ml.MaskedSequential, lambda part: ml.EncoderBlock(8, attention=part)):
        with pytest.raises(TypeError, match=f"invert it: {name}=~"):
            build(layer)
    stack = ml.MaskedSequential(ml.FeedForward(8))
    stack[0].forward = layer.forward
    with pytest.raises(TypeError, match="invert it"):
        stack(x, HOLES)


def test_a_stack_with_an_assigned_forward_compiles():
    stack, x = ml.MaskedSequential(ml.FeedForward(8)), torch.randn(5, 7, 8)
    stack[0].forward = lambda x, step=2.0, mask=None: running_sum(step * x, mask)
    compiled = torch.compile(stack, fullgraph=True, backend="eager")
    close(compiled(x, HOLES), running_sum(2 * x, HOLES))


def test_an_input_for_a_part_that_a_block_will_not_run_is_refused():
    block, x = ml.DecoderBlock(8, 2), torch.randn(2, 3, 8)
    block.cross_attention, block.decay = ml.CrossAttention(8, 2), Decay()
    reader = ml.DecoderBlock(8, 2, cross_attention=ml.CrossAttention(8, 2))
    for model in (block, ml.MaskedSequential(reader, block)):
        with pytest.raises(TypeError, match="DecoderBlock reads a context"):
            model(x, context=x)
    with pytest.raises(TypeError, match="takes times="):
        block(x, times=x[..., 0])


def test_a_subclass_may_run_an_assigned_cross_attention_itself():
    class Reading(ml.DecoderBlock):
        def forward(self, x, mask=None, **inputs):
            x = super().forward(x, mask, **inputs)
            return x + self.cross_attention(x, mask, **inputs)

    block, x = Reading(8, 2), torch.randn(2, 3, 8)
    block.cross_attention = ml.CrossAttention(8, 2)
    plain = ml.DecoderBlock.forward(block, x)
    close(ml.MaskedSequential(block)(x, context=x), plain + block.cross_attention(plain, context=x))


def test_a_copy_that_is_saved_beside_the_original_is_the_users_code():
    source, embedded = inspect.getsource(ml.models.encoder), "self.embedding(tokens, layout)"
    names = {"__name__": "maskedlayers.models.my_encoder"}
    exec(source.replace(embedded, f"{embedded}.cumsum(1)"), names)
    model, tokens = names["SequenceEncoder"](11, 8, **SIZES), torch.randint(11, GAPS.shape)
    close(model(tokens, PACKED), each_document(model, tokens, GAPS))


def test_every_module_class_of_the_package_is_known_as_ours():
    files = pkgutil.walk_packages(ml.__path__, "maskedlayers.")
    values = [each for file in files for each in vars(importlib.import_module(file.name)).values()]
    kinds = {each for each in values if isinstance(each, type) and issubclass(each, nn.Module)}
    own = {kind for kind in kinds if kind.__module__.startswith("maskedlayers.")}
    assert own and own == set(filter(is_ours, kinds))


def test_a_buffer_that_was_averaged_through_its_data_is_built_anew():
    layer, x, cache = ml.CausalSelfAttention(8, 2), torch.randn(2, 6, 8), ml.KVCache()
    for buffer in layer.buffers():
        buffer.data = 0.9 * buffer.data + 0.1 * buffer.data
    close(torch.cat([layer(chunk, cache=cache) for chunk in x.split(3, 1)], 1), layer(x))
    close(layer.causal_mask, ml.causal_mask(512), 0)
    assert layer.causal_mask.dtype == torch.bool


def test_takes_layout_on_an_instance_is_refused():
    with pytest.raises(TypeError, match="in the body of the class"):
        DropsFirst().takes_layout = True
