import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import maskedlayers as ml
from maskedlayers.functional import masked_softmax, next_token_loss
from maskedlayers.models import GPT
from tests.cases import CASES, DOCUMENTS, MASKS, alone, close, each_case, each_document, results

HOLES, GAPS = MASKS["holes"], DOCUMENTS["gaps"]


def packed(documents=GAPS):
    return ml.Layout(documents != 0, documents=documents)


def test_a_layout_packs_as_indexing_does_and_pickles():
    x, layout = torch.randn(5, 7, 2), ml.Layout(HOLES.long())
    for each in (layout, pickle.loads(pickle.dumps(layout)), layout.to("cpu")):
        close((each.pack(x), each.lengths), (x[HOLES], HOLES.sum(1)), 0)
        close(each.unpack(x[HOLES]), x * HOLES[..., None], 0)
        assert ml.as_layout(each, x) is each


def test_a_document_starts_where_the_id_differs_from_the_rows_previous_real_token():
    assert packed().lengths.tolist() == [2, 2, 2, 3, 1, 1]
    layout = packed(torch.tensor([[1, 1, 2, 2]]))
    assert ml.token_positions(layout).tolist() == [[0, 1, 0, 1]]
    assert ml.pairwise_mask(layout)[0].sum(1).tolist() == [2] * 4
    losses = next_token_loss(
        torch.zeros(1, 4, 3), torch.ones(1, 4).long(), layout, reduction="none"
    )
    assert (losses > 0).tolist() == [[False, True, False, True]]
    close(
        masked_softmax(torch.tensor([[0.0, 0, 5, -torch.inf]]), layout, 1)[0].tolist(),
        [0.5, 0.5, 1, 0],
    )


def test_a_layout_does_not_follow_later_changes_to_its_mask():
    mask = HOLES.clone()
    layout = ml.Layout(mask)
    mask.fill_(True)
    assert torch.equal(ml.as_mask(layout, HOLES), HOLES)


def test_one_layout_serves_inference_and_then_training():
    model, tokens, layout = CASES["gpt"].build(), CASES["gpt"].input(GAPS), packed()
    with torch.inference_mode():
        expected = model(tokens, layout)
    close(results(lambda x: model(x, layout), model, tokens)["out"], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ml.as_mask(packed(), x), "several sequences in a row"),
        (lambda x: ml.FeedForward(8)(x[:2], packed()), r"\(2, 7\), got shape \(4, 7\)"),
        (lambda x: ml.FeedForward(8)(x, packed().to("meta")), "is on meta"),
        (lambda x: ml.FeedForward(8)(x, GAPS), r"Layout\(ids != 0, documents=ids\)"),
        (lambda x: ml.FeedForward(8)(x, ml.pairwise_mask(packed())), "block-diagonal"),
        (lambda x: ml.DecoderBlock(8, 2)(x, packed(), cache=ml.KVCache()), "cannot take documents"),
        (lambda x: CASES["users"].make()(x, packed(), cache=ml.KVCache()), "cannot take documents"),
        (lambda x: ml.Layout(GAPS != 0, documents=GAPS[:1]), "documents must be"),
        (lambda x: ml.Layout(GAPS != 0, documents=GAPS.float()), "integer"),
        (lambda x: ml.pack_batch([[1], []]), "sequence 1 has 0 tokens"),
        (lambda x: ml.pack_batch([[1, 2, 3]], 2), "sequence 0 has 3 tokens"),
        (
            lambda x: ml.MaskedMeanPool()(
                torch.nested.as_nested_tensor(list(x), layout=torch.jagged)
            ),
            "pad_batch",
        ),
    ],
)
def test_what_would_mix_or_misplace_sequences_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.randn(4, 7, 8))


@pytest.mark.parametrize(("max_length", "shape"), [(None, (1, 11)), (5, (3, 5)), (20, (1, 20))])
def test_pack_batch_keeps_the_order_and_cuts_nothing(max_length, shape):
    sequences = [torch.randn(n, 2) for n in (3, 2, 4, 2)]
    x, layout = ml.pack_batch(sequences, max_length, value=torch.nan)
    assert x.shape[:2] == shape
    close(ml.MaskedMeanPool()(x, layout), torch.stack([each.mean(0) for each in sequences]))


@each_case()
@pytest.mark.parametrize("documents", [False, True])
def test_a_layout_from_the_host_never_reads_the_device(case, documents):
    layer, x = case.build(), case.input(GAPS)
    layout = packed() if documents else ml.Layout(GAPS != 0)
    shape = layer(x, layout).shape
    found = results(lambda x: layer(x, layout.to("meta")), layer.to("meta"), x.to("meta"))
    assert found["out"].shape == shape


@pytest.mark.parametrize("hooked", [False, True])
def test_a_layout_saves_the_paddings_flops_on_a_device(hooked):
    mask = ml.lengths_to_mask([256, 30, 40, 50, 20, 60, 30, 26])  # A quarter is real.
    with torch.device("meta"):
        model = GPT(1000, 256, num_heads=4, num_layers=2)
    if hooked:  # As FSDP2 does.
        model.layers[2].register_forward_pre_hook(lambda *_: None)

    def flops(mask):
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(8, 256, dtype=int, device="meta"), mask, target_mask=mask).backward()
        counts = counter.get_flop_counts()["Global"]
        return counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm], sum(counts.values())

    (linear, total), padded = flops(ml.Layout(mask).to("meta")), flops(mask.to("meta"))
    assert linear <= padded[0] / 4
    assert total - linear <= padded[1] - padded[0]  # Attention is one call, on padded rows.


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["encoder", "gpt", "stack"])
def test_without_a_mask_sdpa_gets_none(name, compiled):
    model, masks = CASES[name].build(), []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention:
                masks.append(args[3])
            return func(*args, **(kwargs or {}))

    def backend(graph, inputs):
        return lambda *args: spied(graph, *args)

    def spied(function, *args):
        with Spy():
            return function(*args)

    x = CASES[name].input(HOLES)
    torch.compile(model, backend=backend, fullgraph=True)(x) if compiled else spied(model, x)
    assert masks
    assert all(mask is None for mask in masks)


@pytest.mark.parametrize(
    "layout", [packed(), ml.Layout(GAPS != 0), GAPS != 0], ids=["packed", "layout", "mask"]
)
def test_the_loss_with_a_target_mask_computes_only_the_logits_that_it_needs(layout, path):
    model, tokens, marked = CASES["gpt"].build(), torch.randint(11, GAPS.shape), GAPS == 2
    expected = results(
        lambda x: next_token_loss(model(x, layout), x, layout, target_mask=marked), model, tokens
    )
    logits, sizes = model.embedding.logits, []
    model.embedding.logits = lambda x: sizes.append(x.shape[1]) or logits(x)
    close(results(lambda x: model(x, layout, target_mask=marked), model, tokens), expected)
    assert path in ("static", "bounded") or sizes == [
        int((marked & (ml.token_positions(layout) > 0)).sum())
    ]


def test_documents_attend_to_their_own_contexts(path):
    model, tokens = CASES["seq2seq"].build().model, torch.randint(11, GAPS.shape)
    sources = [torch.randint(11, (n,)) for n in (3, 1, 4, 2, 5, 2)]
    targets = packed().pack(tokens).split(packed().lengths.tolist())
    expected = [model(t[None], context=s[None])[0] for t, s in zip(targets, sources, strict=True)]
    for context, mask in (ml.pack_batch(sources, 6), ml.pad_batch(sources)):
        out = model(tokens, packed(), context=context, context_mask=mask)
        close(out[GAPS != 0], torch.cat(expected))
    with pytest.raises(ValueError, match="6 sequences but context has 4"):
        model(tokens, packed(), context=tokens)


def test_nan_stays_in_its_document(path):
    model, x = CASES["encoder_block"].build(), torch.randn(4, 7, 8)
    expected = each_document(model, x, GAPS)
    x[GAPS == 1] = torch.nan
    close(model(x, packed())[GAPS != 1], expected[GAPS != 1])


def test_the_mask_of_packed_documents_is_a_plain_mask_of_rows():
    mask = packed(torch.tensor([[1, 1, 2, 2, 0]])).mask
    assert ml.as_layout(mask, torch.ones(1, 5, 1)).lengths.tolist() == [4]


def test_narrowing_a_layout_keeps_a_document_that_ends_up_empty():
    layout, keep = packed(torch.tensor([[1, 2, 2, 1, 1]])), torch.tensor([[1, 0, 0, 1, 1]])
    for narrow in (layout & keep, keep & layout):
        assert ml.MaskedSumPool()(torch.ones(1, 5, 1), narrow).tolist() == [[1], [0], [2]]


def test_layers_that_see_different_keys_can_share_a_layout(path):
    layout, x = ml.Layout(HOLES), torch.randn(5, 7, 8)
    for kind in (ml.SelfAttention, ml.CausalSelfAttention):
        for window in (2, 3, None):
            layer = kind(8, 2, window=window)
            close(layer(x, layout), alone(layer, x, HOLES))


def test_one_layout_can_attend_to_contexts_of_different_lengths(path):
    mask, x, context = MASKS["right"], torch.randn(4, 7, 8), torch.randn(4, 4, 8)
    layer, layout = ml.CrossAttention(8, 2), ml.Layout(mask)
    for lengths in ([1, 2, 3, 4], [4, 3, 2, 1]):
        out = layer(x, layout, context=context, context_mask=ml.lengths_to_mask(lengths))
        for i, length in enumerate(lengths):
            close(out[i, mask[i]], layer(x[i, mask[i]][None], context=context[i, :length][None])[0])
