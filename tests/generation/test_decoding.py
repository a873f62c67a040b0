from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.models import GPT
from tests.cases import RunningSum, close, needs_jit

PROMPTS = [[1, 2, 3, 4, 5], [6], [7, 8, 9], [3, 1]]


class Mine(nn.Module):
    """A user's model: no base class, no `last_only`, no limit."""

    def __init__(self):
        super().__init__()
        attention = ml.CausalSelfAttention(16, 2, rotary=ml.RotaryEmbedding(8), window=4)
        self.embedding, self.head = nn.Embedding(11, 16), nn.Linear(16, 11)
        self.block = ml.DecoderBlock(16, attention=attention, dropout=0.5)

    def forward(self, tokens, mask=None, cache=None):
        return self.head(self.block(self.embedding(tokens), mask, cache=cache))


def gpt():
    return GPT(11, 16, num_heads=2, num_layers=2, max_length=24, dropout=0.5)


@pytest.fixture(params=[gpt, Mine])
def model(request):
    model = request.param().double()
    for parameter in model.parameters():  # Large weights give varied text.
        nn.init.normal_(parameter, std=0.5 if parameter.ndim == 2 else 0.1)
    for norm in (m for m in model.modules() if isinstance(m, nn.LayerNorm)):
        norm.reset_parameters()
    return model


def greedy(model, prompt, count, ends=()):
    """One prompt, no cache, no padding."""
    new = []
    while len(new) < count and not (new and new[-1] in ends):
        new.append(model.eval()(torch.tensor([prompt + new]))[0, -1].argmax().item())
    return new


def rows(tokens, mask):
    return [row[real].tolist() for row, real in zip(tokens, mask, strict=True)]


def ends_that_stagger(model):
    texts = [greedy(model, prompt, 8) for prompt in PROMPTS]
    for ends in ([a, b] for a in range(11) for b in range(a)):
        if len({next((i for i, t in enumerate(text) if t in ends), 8) for text in texts}) > 2:
            return ends
    raise AssertionError("the model's text is too uniform to test with")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("shared", [False, True])
def test_each_row_equals_its_prompt_alone(model, side, shared, path):
    ends, cache = ends_that_stagger(model), ml.KVCache() if shared else None
    batch = ml.pad_batch(PROMPTS, side=side)
    new, mask = ml.generate(model.train(), *batch, max_new_tokens=8, eos_token_id=ends, cache=cache)
    assert all(part.training for part in model.modules())
    expected = [greedy(model, prompt, 8, ends) for prompt in PROMPTS]
    close((new, mask), ml.pad_batch(expected), 0)


def test_the_next_call_continues_the_same_text(model):
    cache, texts, ends = ml.KVCache(), [[] for _ in PROMPTS], ends_that_stagger(model)
    for prompts, count in ((PROMPTS, 8), ([[2], [3, 4], [5], [6]], 0), (PROMPTS[::-1], 3)):
        options = {"max_new_tokens": count, "eos_token_id": ends, "cache": cache}
        new = rows(*ml.generate(model, *ml.pad_batch(prompts), **options))
        for text, prompt, reply in zip(texts, prompts, new, strict=True):
            assert reply == greedy(model, text + prompt, count, ends)
            text += prompt + reply
        assert cache.lengths.tolist() == [len(text) for text in texts]


def test_a_stream_is_lazy_and_leaves_all_modes_alone_even_if_abandoned(model):
    cache, frozen = ml.KVCache(), model.embedding.eval()
    steps = ml.stream(model, torch.tensor([[1, 2]]), max_new_tokens=9, cache=cache)
    for count in (1, 2):
        next(steps)
        assert (torch.is_grad_enabled(), model.training, frozen.training) == (True, True, False)
        assert cache.lengths.tolist() == [2 + count]
    steps.close()
    assert cache.lengths.tolist() == [4]


@pytest.mark.parametrize("shared", [False, True])
def test_finished_rows_and_prompt_logits_cost_nothing(shared, monkeypatch):
    model, seen, heads = GPT(11, 1024, num_heads=2, num_layers=1), [], []
    model.layers[2].feed_forward.up_proj.register_forward_pre_hook(
        lambda _, x: seen.append(len(x[0]))
    )
    logits = model.embedding.logits
    monkeypatch.setattr(
        model.embedding, "logits", lambda x, m: heads.append(x.shape[1]) or logits(x, m)
    )

    def end_row_i_at_step_i(logits, tokens, mask):
        logits[:, 0] = -torch.inf
        logits[tokens.shape[1] - 5, 0] = 1e9
        return logits

    options = {"edit_logits": end_row_i_at_step_i, "cache": ml.KVCache() if shared else None}
    _, mask = ml.generate(
        model, *ml.pad_batch(PROMPTS), max_new_tokens=9, eos_token_id=0, **options
    )
    assert mask.sum(1).tolist() == [1, 2, 3, 4]
    assert seen == ([11, 4, 3, 2, 1] if shared else [11, 3, 2, 1])
    assert set(heads) == {1}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0]),
        ({"temperature": 1e-50}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.2, 0.4, 0.1, 0.3]),
        ({"temperature": 0.5}, [4 / 30, 16 / 30, 1 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99}, [0.2, 0.4, 0.1, 0.3]),
        ({"top_p": 0.75}, [2 / 9, 4 / 9, 0, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_sampling_follows_the_distribution(options, expected):
    model, chances = GPT(4, 2, num_heads=1, num_layers=0), torch.tensor([0.2, 0.4, 0.1, 0.3])
    options |= {"max_new_tokens": 1, "edit_logits": lambda x, *_: chances.log().expand_as(x)}
    prompts, state = torch.zeros(8000, 1).long(), torch.get_rng_state()
    first, second = (
        ml.generate(model, prompts, generator=torch.Generator().manual_seed(1), **options)[0]
        for _ in range(2)
    )
    assert torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())
    shares = (first.flatten().bincount(minlength=4) / 8000).tolist()
    assert shares == pytest.approx(expected, abs=0.02)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": torch.tensor([[1, 1], [0, 0]])}, r"rows \[1\] are empty"),
        ({"max_new_tokens": 23}, "make 25, more than the model's max_length=24"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": torch.nan}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"eos_token_id": [1.5]}, "eos_token_id"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"pad_token_id": None}, "pad_token_id"),
        ({"generator": 3}, "manual_seed"),
        ({"generator": [torch.Generator(), None]}, "manual_seed"),
        ({"generator": [torch.Generator()]}, "1 generators for 2 rows"),
        ({"context": torch.ones(3, 2)}, "3 contexts for 2 prompts"),
        ({"context": torch.tensor(1)}, r"context must be .* got shape \(\)"),
        ({"cache": {}}, "KVCache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("function", [ml.generate, ml.stream])
def test_bad_requests_fail_before_any_work(function, options, message):
    model = gpt()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises((ValueError, TypeError), match=message):
        function(model, torch.ones(2, 2).long(), **{"max_new_tokens": 2, **options})


def test_the_limit_counts_the_cache_and_can_be_reached():
    model, cache, prompt = gpt(), ml.KVCache(), torch.ones(1, 2).long()
    ml.generate(model, prompt, max_new_tokens=10, cache=cache)
    with pytest.raises(ValueError, match="make 25"):
        ml.generate(model, prompt, max_new_tokens=11, cache=cache)
    ml.generate(model, prompt, max_new_tokens=10, cache=cache)
    assert cache.lengths.tolist() == [24]


def test_a_model_that_ignores_its_cache_is_refused():
    class Forgetful(Mine):
        def forward(self, tokens, mask, cache):
            return super().forward(tokens, mask)

    with pytest.raises(TypeError, match="without the cache"):
        ml.generate(Forgetful(), torch.ones(1, 2).long(), max_new_tokens=2)


def test_logits_that_leave_no_choice_are_refused():
    with pytest.raises(ValueError, match="no token can be chosen"):
        ml.generate(
            gpt(), torch.tensor([[1]]), max_new_tokens=1, edit_logits=lambda x, *_: x - torch.inf
        )


@pytest.mark.parametrize(
    "layer", [ml.SinusoidalPositions(16), ml.MaskedConv1d(16, 16, 2, 1, "causal")]
)
def test_one_layer_left_out_of_the_cache_is_refused(layer):
    class Partly(Mine):
        def forward(self, tokens, mask, cache):
            return self.head(
                self.block(self.extra(self.embedding(tokens), mask), mask, cache=cache)
            )

    model, cache = Partly(), ml.KVCache()
    model.extra = layer
    with pytest.raises(TypeError, match="without the cache"):
        ml.generate(model, torch.ones(1, 2).long(), max_new_tokens=2, cache=cache)
    assert cache.lengths.tolist() == []


def test_a_decoder_with_a_context_for_each_row_keeps_its_rows():
    class Translator(Mine):
        def forward(self, tokens, mask, cache):
            x = self.block(self.embedding(tokens), mask, cache=cache)
            with ml.KVCache.paused():
                context = self.encoder(self.source)
            return self.head(x + self.cross(x, mask, context=context))

    model, prompts = Translator(), torch.tensor([[1], [2], [3]])
    model.encoder, model.cross = ml.EncoderBlock(16, 2), ml.CrossAttention(16, 2)
    model.source = torch.randn(3, 4, 16)
    free, _ = ml.generate(model, prompts, max_new_tokens=5)
    new, mask = ml.generate(model, prompts, max_new_tokens=5, eos_token_id={free[0, 0].item()})
    assert mask[0].sum() < mask.sum(1).max()
    close(new[mask], free[:, : mask.shape[1]][mask], 0)


class Forgets(Mine):
    """Each `extra` needs the past, and is not given the cache."""

    def forward(self, tokens, mask, cache):
        return self.head(self.block(self.extra(self.embedding(tokens), mask), mask, cache=cache))


@pytest.mark.parametrize(
    "extra",
    [
        RunningSum(),
        lambda x, mask: x + torch.arange(x.shape[1])[:, None].mul(torch.arange(16)).sin(),
        ml.MaskedConv1d(16, 16, 2, padding="causal", dilation=9),
        ml.CausalSelfAttention(16, 2),
    ],
)
def test_any_model_that_forgets_is_refused(extra):
    model = Forgets()
    model.extra = extra
    known = isinstance(extra, nn.Module)  # Only the probe can tell what a function does.
    error, message = (TypeError, "without the cache") if known else (ValueError, "forgets the past")
    with pytest.raises(error, match=message):
        ml.generate(model, torch.ones(1, 2).long(), max_new_tokens=20)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_convolutions_rnns_and_a_users_state_generate(dtype):
    model = ml.MaskedSequential(
        nn.Embedding(11, 16),
        ml.MaskedConv1d(16, 16, 3, padding="causal"),
        ml.MaskedRNN(nn.GRU(16, 16)),
        RunningSum(),
        nn.Linear(16, 11),
    ).to(dtype)
    new = rows(*ml.generate(model, *ml.pad_batch(PROMPTS), max_new_tokens=6))
    assert [len(row) for row in new] == [6] * 4
    assert dtype != torch.float64 or new == [greedy(model, prompt, 6) for prompt in PROMPTS]


def test_two_threads_share_a_model_left_in_training_mode(model):
    prompts = ml.pad_batch(PROMPTS)
    expected = ml.generate(model.train(), *prompts, max_new_tokens=12)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: ml.generate(model, *prompts, max_new_tokens=12), range(12)):
            close(found, expected, 0)
    assert all(part.training for part in model.modules())


def test_a_call_that_fails_midway_leaves_the_cache_as_it_was(model):
    cache, prompt = ml.KVCache(), torch.tensor([[1, 2]])
    text = [1, 2, *ml.generate(model, prompt, max_new_tokens=2, cache=cache)[0][0].tolist()]
    with pytest.raises(ZeroDivisionError):
        edit = {"edit_logits": lambda logits, tokens, _: logits + 0 / (tokens.shape[1] - 5)}
        ml.generate(model, prompt, max_new_tokens=9, cache=cache, **edit)
    new = ml.generate(model, prompt, max_new_tokens=4, cache=cache)
    assert rows(*new) == [greedy(model, [*text, 1, 2], 4)]


def test_stored_ids_a_layout_and_a_pad_token(model):
    (tokens, mask), ends = ml.pad_batch(PROMPTS), ends_that_stagger(model)
    options = {"max_new_tokens": 8, "eos_token_id": ends, "pad_token_id": -1}
    expected = ml.pad_batch([greedy(model, prompt, 8, ends) for prompt in PROMPTS], value=-1)
    close(ml.generate(model, tokens.to(torch.uint16), ml.Layout(mask), **options), expected, 0)
    steps = zip(*ml.stream(model, tokens, mask, **options), strict=True)
    close(tuple(torch.stack(each, 1) for each in steps), expected, 0)


def test_a_row_with_its_own_generator_and_penalty_ignores_its_batch(model):
    def sample(prompts, seeds):
        options = {"temperature": 1.5, "repetition_penalty": 3.0, "eos_token_id": 4}
        own = [torch.Generator().manual_seed(seed) for seed in seeds]
        batch = ml.pad_batch(prompts, value=5, side="left")
        return rows(*ml.generate(model, *batch, max_new_tokens=9, generator=own, **options))

    assert sample(PROMPTS, range(4)) == [sample([p], [i])[0] for i, p in enumerate(PROMPTS)]


def test_an_error_about_logits_names_the_row():
    def spoil(logits, tokens, mask):
        return logits.index_fill(0, torch.tensor([2]), torch.nan)

    with pytest.raises(ValueError, match="row 2 hold NaN"):
        ml.generate(gpt(), *ml.pad_batch(PROMPTS), max_new_tokens=2, top_k=3, edit_logits=spoil)


def test_under_peft_only_the_last_logits_are_computed():
    model, batch, shapes = gpt(), ml.pad_batch(PROMPTS), []
    expected = ml.generate(model, *batch, max_new_tokens=3)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["layers.0"])
    tuned = peft.get_peft_model(model, config)
    tuned.register_forward_hook(lambda _, args, out: shapes.append(out.shape))
    close(ml.generate(tuned, *batch, max_new_tokens=3), expected, 0)
    assert set(shapes) == {(4, 11)}


class Faulty(Mine):
    def forward(self, tokens, mask, cache):
        x = self.embedding(tokens)
        if self.fault == "positions":
            x = x + torch.arange(x.shape[1])[:, None].mul(torch.arange(16)).sin()
        if self.fault == "random":
            x = nn.functional.dropout(x)
        logits = self.head(self.block(x, None if self.fault == "mask" else mask, cache=cache))
        return logits.index_fill(2, torch.tensor(3), -1e9)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("positions", "forgets"), ("mask", "reads the padding"), ("random", "is random")],
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_probe_sees_past_a_banned_token(fault, message, side):
    model, batch = Faulty(), ml.pad_batch(PROMPTS, side=side)
    model.fault = None
    assert rows(*ml.generate(model, *batch, max_new_tokens=1))[0] != [3]
    model.fault = fault
    with pytest.raises(ValueError, match=message):
        ml.generate(model, *batch, max_new_tokens=4)


def test_a_strided_model_cannot_generate():
    model = ml.MaskedSequential(nn.Embedding(11, 8), ml.MaskedConv1d(8, 11, 2, 2, "causal"))
    with pytest.raises(TypeError, match="strided"):
        ml.generate(model, torch.tensor([[1]]), max_new_tokens=4)


def test_a_finished_row_leaves_its_generator_alone():
    def end_row_0(logits, tokens, mask):
        return logits.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(99.0))

    model, states = gpt(), []
    for count in (1, 3):
        own = [torch.Generator().manual_seed(seed) for seed in range(count)]
        options = {"eos_token_id": 0, "top_k": 5, "generator": own, "edit_logits": end_row_0}
        ml.generate(model, *ml.pad_batch(PROMPTS[:count]), max_new_tokens=5, **options)
        states.append(own[0].get_state())
    close(*states, 0)


@pytest.mark.filterwarnings("ignore")
@needs_jit
def test_a_scripted_part_generates():
    head = ml.Tokenwise(torch.jit.script(nn.Linear(8, 11)))
    model = ml.MaskedSequential(nn.Embedding(11, 8), ml.DecoderBlock(8, 2), head)
    assert rows(*ml.generate(model, torch.tensor([[1]]), max_new_tokens=4)) == [
        greedy(model, [1], 4)
    ]


@pytest.mark.parametrize("base", [nn.Module, ml.MaskedLayer])
def test_a_users_model_gets_a_bool_mask_even_without_padding(base):
    masks = []

    class Bigram(base):
        def forward(self, tokens, mask, cache):
            masks.append(mask)
            return nn.functional.one_hot((tokens + 1) % 11, 11).float()

    new = ml.generate(Bigram(), torch.tensor([[1], [3]]), max_new_tokens=4, eos_token_id=5)
    assert rows(*new) == [[2, 3, 4, 5], [4, 5]]
    assert {(type(mask), mask.dtype) for mask in masks} == {(torch.Tensor, torch.bool)}
    assert [len(mask) for mask in masks[-4:]] == [2, 2, 1, 1]


def test_editing_what_a_stream_yields_changes_no_later_step(model):
    batch, found = ml.pad_batch(PROMPTS), []
    options = {"max_new_tokens": 4, "repetition_penalty": 2.0}
    for token, real in ml.stream(model, *batch, **options):
        found.append(token.clone())
        token.zero_(), real.zero_()
    close(torch.stack(found, 1), ml.generate(model, *batch, **options)[0], 0)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_label_for_each_row_follows_it_as_the_context(beams):
    class Conditioned(Mine):
        def forward(self, tokens, mask=None, cache=None, *, context):
            x = self.embedding(tokens) + 3 * self.embedding(context)[:, None]
            return self.head(self.block(x, mask, cache=cache))

    model, labels = Conditioned(), torch.tensor([0, 1, 2, 3])
    options = {"max_new_tokens": 5, "eos_token_id": [1, 2, 3], "num_beams": beams}
    new, real = ml.generate(model, *ml.pad_batch(PROMPTS), context=labels, **options)
    for row, prompt in enumerate(PROMPTS):
        alone, _ = ml.generate(model, torch.tensor([prompt]), context=labels[[row]], **options)
        assert new[row, real[row]].tolist() == alone[0].tolist()
