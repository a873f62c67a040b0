import ast
import inspect
import math
import runpy
import shutil

import pytest
import torch

import maskedlayers as ml
from maskedlayers.functional import masked_last, next_token_loss
from maskedlayers.models import GPT, SequenceEncoder
from tests.cases import MASKS, close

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
        if isinstance(node, ast.ImportFrom) and node.module != "torch":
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


def test_a_gpt_with_an_encode_of_its_own_keeps_its_results():
    class WithTokenizer(GPT):
        def encode(self, text):
            return [int(digit) for digit in text]

    model, plain = (kind(11, 8, num_heads=2, num_layers=1) for kind in (WithTokenizer, GPT))
    plain.load_state_dict(model.state_dict())
    tokens = torch.tensor([model.encode("314")])
    close(model(tokens), plain(tokens), 0)
