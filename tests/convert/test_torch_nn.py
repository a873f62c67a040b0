import copy

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.convert import from_torch
from tests.cases import MASKS, close

MASK = MASKS["right"]


def layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 12, **{"batch_first": True, **options})


def decoder_layer(**options):
    return nn.TransformerDecoderLayer(8, 2, 12, **{"batch_first": True, **options})


def shaken(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.double().eval()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        layer,
        lambda: layer(activation="gelu", norm_first=True, layer_norm_eps=0.1),
        lambda: layer(activation=nn.PReLU(), bias=False),
        lambda: nn.TransformerEncoder(layer(), 2, nn.RMSNorm(8), enable_nested_tensor=False),
    ],
)
def test_encoders_give_the_same_results(make, causal, path):
    source, x = shaken(make()), torch.randn(4, 7, 8).double()
    expected = source(x, ~ml.causal_mask(7) if causal else None, ~MASK)
    close(from_torch(source, causal=causal)(x, MASK)[MASK], expected[MASK], 1e-10)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        decoder_layer,
        lambda: decoder_layer(activation="gelu", norm_first=True, layer_norm_eps=0.1, bias=False),
        lambda: nn.TransformerDecoder(decoder_layer(), 2, nn.LayerNorm(8)),
    ],
)
def test_decoders_give_the_same_results(make, causal, path):
    source, (x, memory) = shaken(make()), torch.randn(2, 4, 7, 8).double()
    future, memory_mask = ~ml.causal_mask(7) if causal else None, MASK.flip(0, 1)
    expected = source(x, memory, future, None, ~MASK, ~memory_mask)
    actual = from_torch(source, causal=causal)(x, MASK, context=memory, context_mask=memory_mask)
    close(actual[MASK], expected[MASK], 1e-10)


def test_a_decoder_gives_the_same_results_in_chunks():
    source = shaken(nn.TransformerDecoder(decoder_layer(), 2))
    ours, cache = from_torch(source, causal=True), ml.KVCache()
    x, memory = torch.randn(2, 4, 7, 8).double()
    chunks = [ours(chunk, context=memory, cache=cache) for chunk in x.split(3, dim=1)]
    close(torch.cat(chunks, 1), source(x, memory, ~ml.causal_mask(7)), 1e-10)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_attention_gives_the_same_results_and_weights(causal, bias, path):
    source = shaken(nn.MultiheadAttention(8, 2, bias=bias, batch_first=True))
    ours, x = from_torch(source, causal=causal), torch.randn(4, 7, 8).double()
    future = ~ml.causal_mask(7) if causal else None
    out, weights = source(x, x, x, key_padding_mask=~MASK, attn_mask=future)
    close(ours(x, MASK)[MASK], out[MASK], 1e-10)
    close(ours.attention_weights(x, MASK).mean(1)[MASK], weights[MASK], 1e-10)


def test_attention_to_another_width_becomes_cross_attention():
    source = shaken(nn.MultiheadAttention(8, 2, kdim=3, vdim=3, batch_first=True))
    x, context = torch.randn(4, 2, 8).double(), torch.randn(4, 7, 3).double()
    ours = from_torch(source, causal=False)(x, context=context, context_mask=MASK)
    close(ours, source(x, context, context, ~MASK)[0], 1e-10)


@pytest.mark.parametrize("causal", [False, True])
def test_a_time_first_source_converts_to_batch_first_layers(causal):
    x, memory = torch.randn(7, 4, 8).double(), torch.randn(3, 4, 8).double()
    future, rows = ~ml.causal_mask(7) if causal else None, x.transpose(0, 1)

    def check(source, expected, **context):
        ours = from_torch(source, causal=causal, batch_first=True)
        close(ours(rows, MASK, **context)[MASK], expected.transpose(0, 1)[MASK], 1e-10)

    attention = shaken(nn.MultiheadAttention(8, 2))
    check(attention, attention(x, x, x, ~MASK, attn_mask=future)[0])
    encoder = shaken(nn.TransformerEncoder(layer(batch_first=False), 2, None, False))
    check(encoder, encoder(x, future, ~MASK))
    decoder = shaken(nn.TransformerDecoder(decoder_layer(batch_first=False), 2))
    check(decoder, decoder(x, memory, future, None, ~MASK), context=memory.transpose(0, 1))


def test_time_first_attention_to_another_width_converts():
    source = shaken(nn.MultiheadAttention(8, 2, kdim=3, vdim=3))
    x, context = torch.randn(2, 4, 8).double(), torch.randn(7, 4, 3).double()
    ours = from_torch(source, causal=False, batch_first=True)
    actual = ours(x.transpose(0, 1), context=context.transpose(0, 1), context_mask=MASK)
    close(actual.transpose(0, 1), source(x, context, context, ~MASK)[0], 1e-10)


def test_batch_first_may_be_said_of_any_source_and_never_denied():
    source, x = shaken(layer()), torch.randn(2, 3, 8).double()
    close(from_torch(source, causal=False, batch_first=True)(x), source(x), 1e-10)
    for each in (source, layer(batch_first=False)):
        with pytest.raises(ValueError, match="from_torch with batch_first=True"):
            from_torch(each, causal=False, batch_first=False)


@pytest.mark.parametrize("causal", [False, True])
def test_a_source_that_mixes_the_two_orders_is_refused(causal):
    source = nn.TransformerDecoder(decoder_layer(), 2)
    source.layers[1] = decoder_layer(batch_first=False)
    with pytest.raises(ValueError, match="differ on a few tokens"):
        from_torch(source, causal=causal, batch_first=True)


@pytest.mark.parametrize("make", [layer, decoder_layer])
def test_the_result_is_a_copy_with_the_same_settings(make):
    source = make(dropout=0.3).bfloat16()
    source.linear1.requires_grad_(False)
    before, random_state = copy.deepcopy(source.state_dict()), torch.get_rng_state()
    block = from_torch(source, causal=True)
    assert torch.equal(random_state, torch.get_rng_state())
    assert block.training and source.training
    assert {p.dtype for p in block.parameters()} == {torch.bfloat16}
    assert {m.p for m in block.modules() if isinstance(m, nn.Dropout)} == {block.attention.dropout}
    frozen = [name for name, p in block.named_parameters() if not p.requires_grad]
    assert frozen == ["feed_forward.up_proj.weight", "feed_forward.up_proj.bias"]
    for parameter in block.parameters():
        nn.init.zeros_(parameter)
    close(source.state_dict(), before, 0)


def test_a_source_on_the_meta_device_takes_saved_weights():
    source, x = shaken(layer()), torch.randn(2, 3, 8).double()
    ours = from_torch(layer(device="meta").eval(), causal=False)
    ours.load_state_dict(from_torch(source, causal=False).state_dict(), assign=True)
    close(ours(x), source(x), 1e-10)


def with_hook():
    source = decoder_layer()
    source.linear2.register_forward_hook(lambda module, inputs, output: output * 1.01)
    return source


def with_extra_weight():
    source = layer()
    source.gate = nn.Parameter(torch.ones(1))
    return source


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layer(batch_first=False), "batch_first=True"),
        (lambda: layer(activation=lambda x: x), "activation="),
        (lambda: nn.MultiheadAttention(8, 2, add_bias_kv=True, batch_first=True), "add_bias_kv"),
        (
            lambda: nn.MultiheadAttention(8, 2, add_zero_attn=True, batch_first=True),
            "add_zero_attn",
        ),
        (lambda: nn.MultiheadAttention(8, 2, kdim=3, vdim=5, batch_first=True), "vdim=5"),
        (lambda: decoder_layer(batch_first=False), "batch_first=True"),
        (lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True), "a Transformer:"),
        (with_hook, r"hook.*source\.linear2"),
        (lambda: type("Mine", (nn.MultiheadAttention,), {})(8, 2), "Mine"),
        (with_extra_weight, "drop these weights: gate"),
    ],
)
def test_what_would_differ_is_refused_by_name(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_torch(make(), causal=False)
