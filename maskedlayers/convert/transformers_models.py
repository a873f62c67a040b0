"""transformers' GPT-2, Llama and BERT, as our reference models with other layers inside."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import (
    CausalSelfAttention,
    DecoderBlock,
    EncoderBlock,
    FeedForward,
    GatedFeedForward,
    LearnedPositions,
    LengthLimit,
    MaskedPool,
    MaskedSequential,
    RotaryEmbedding,
    SelfAttention,
    TokenEmbedding,
)
from maskedlayers.convert.weights import Weights
from maskedlayers.models import GPT, SequenceEncoder

_TANH_GELU = partial(nn.GELU, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


def from_transformers(model: nn.Module, *, pool: MaskedPool | None = None) -> GPT | SequenceEncoder:
    """Convert a `GPT2LMHeadModel` or `LlamaForCausalLM` to a `GPT`, a `BertModel` to an encoder.

    The result is a copy. BERT takes single sentences, as token type 0 is folded into its positions;
    its pooler is left behind, and `pool` defaults to the mean.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> source = GPT2LMHeadModel(GPT2Config(n_embd=8, n_head=2, n_layer=1))
    >>> from_transformers(source)(torch.tensor([[1, 2, 3]])).shape
    torch.Size([1, 3, 50257])
    """
    name = type(model).__name__
    builders = {"GPT2LMHeadModel": _gpt2, "LlamaForCausalLM": _llama, "BertModel": _bert}
    if name not in builders:
        raise TypeError(
            f"cannot convert a {name}. Load GPT-2 or Llama with AutoModelForCausalLM, or BERT with "
            "AutoModel; merge any adapters first."
        )
    for path, part in model.named_modules():
        if not type(part).__module__.startswith(("transformers.", "torch.nn.modules.")):
            raise TypeError(f"cannot convert '{path}', a {type(part).__name__}: it is custom code")
    if pool is not None and name != "BertModel":
        raise ValueError(f"pool= is for BertModel, and a {name} gives logits. Leave it out.")

    weights = Weights(model)
    with torch.device("meta"):
        target: Any = builders[name](model, weights)
    weights.finish(target)
    if pool is not None:
        if getattr(pool, "ends_time", False) is not True:
            raise TypeError(f"pool must be a MaskedPool such as MaskedFirstPool(), got {pool!r}")
        target.pool = pool.to(target.embedding.weight).train(model.training)
    return target


class UntiedEmbedding(TokenEmbedding):
    """A `TokenEmbedding` whose `logits` come from a matrix of their own."""

    def __init__(self, vocab_size: int, dim: int) -> None:
        super().__init__(vocab_size, dim)
        self.head = nn.Parameter(self.weight.detach().clone())

    def reset_parameters(self) -> None:
        for matrix in self.parameters():
            nn.init.normal_(matrix, std=self.std)

    def _head_weight(self) -> Tensor:
        return self.head


def _gpt2(source: Any, weights: Weights) -> GPT:
    config, dim = source.config, source.config.n_embd
    _require(config, is_causal=True, add_cross_attention=False)
    _require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    norm = partial(nn.LayerNorm, dim, config.layer_norm_epsilon)

    def block(prefix: str) -> DecoderBlock:
        attention = CausalSelfAttention(dim, config.n_head, dropout=config.attn_pdrop)
        activation = _activation(config.activation_function, source, f"{prefix}.mlp.act")
        mlp = FeedForward(dim, hidden_dim=config.n_inner, activation=activation)
        block = DecoderBlock(
            dim, dropout=config.resid_pdrop, attention=attention, feed_forward=mlp, norm=norm()
        )
        # GPT-2 stores its linear weights as (in, out).
        for key in ("weight", "bias"):
            weights.fill_qkv(attention, f"{prefix}.attn.c_attn.{key}", key, transposed=True)
        for name, part in {
            "ln_1": block.attention_norm,
            "attn.c_proj": attention.out_proj,
            "ln_2": block.feed_forward_norm,
            "mlp.c_fc": mlp.up_proj,
            "mlp.c_proj": mlp.down_proj,
        }.items():
            weights.fill(part, f"{prefix}.{name}", transposed=True)
        return block

    layers = MaskedSequential(
        LearnedPositions(config.n_positions, dim),
        nn.Dropout(config.embd_pdrop),
        *(block(f"transformer.h.{index}") for index in range(config.n_layer)),
        norm(),
    )
    weights.fill(layers[0], "transformer.wpe")
    weights.fill(layers[-1], "transformer.ln_f")
    return _language_model(source, weights, "transformer.wte", layers)


def _llama(source: Any, weights: Weights) -> GPT:
    config, dim = source.config, source.config.hidden_size
    _require(config, is_causal=True, sliding_window=None)
    if (rope_type := config.rope_parameters["rope_type"]) != "default":
        raise ValueError(f"cannot convert rope_type={rope_type!r}: only 'default' is reproduced")
    norm = partial(nn.RMSNorm, dim, config.rms_norm_eps)

    def block(prefix: str) -> DecoderBlock:
        attention = CausalSelfAttention(
            dim,
            config.num_attention_heads,
            dropout=config.attention_dropout,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            rotary=RotaryEmbedding(config.head_dim, base=config.rope_parameters["rope_theta"]),
            bias=config.attention_bias,
        )
        mlp = GatedFeedForward(
            dim,
            hidden_dim=config.intermediate_size,
            activation=_activation(config.hidden_act, source, f"{prefix}.mlp.act_fn"),
            bias=config.mlp_bias,
        )
        block = DecoderBlock(dim, attention=attention, feed_forward=mlp, norm=norm())
        for name, part in {
            "input_layernorm": block.attention_norm,
            "self_attn.q_proj": attention.q_proj,
            "self_attn.k_proj": attention.k_proj,
            "self_attn.v_proj": attention.v_proj,
            "self_attn.o_proj": attention.out_proj,
            "post_attention_layernorm": block.feed_forward_norm,
            "mlp": mlp,
        }.items():
            weights.fill(part, f"{prefix}.{name}")
        return block

    layers = MaskedSequential(
        LengthLimit(config.max_position_embeddings),
        *(block(f"model.layers.{index}") for index in range(config.num_hidden_layers)),
        norm(),
    )
    weights.fill(layers[-1], "model.norm")
    return _language_model(source, weights, "model.embed_tokens", layers)


def _language_model(source: Any, weights: Weights, name: str, layers: MaskedSequential) -> GPT:
    table = weights.take(f"{name}.weight")
    vocab_size, dim = table.shape
    model = GPT(vocab_size, dim, num_heads=1, num_layers=0, max_length=layers[0].max_length)
    model.layers = layers
    if source.lm_head.weight is table:
        weights.drop("lm_head.weight")
    else:
        model.embedding = UntiedEmbedding(vocab_size, dim)
        head = weights.take("lm_head.weight")
        weights.put(model.embedding.head, head, head.requires_grad)
    weights.put(model.embedding.weight, table, table.requires_grad)
    return model


def _bert(source: Any, weights: Weights) -> SequenceEncoder:
    config, dim = source.config, source.config.hidden_size
    _require(config, is_decoder=False, is_causal=False, add_cross_attention=False)
    _require(config, position_embedding_type="absolute")
    norm = partial(nn.LayerNorm, dim, config.layer_norm_eps)
    heads, dropout = config.num_attention_heads, config.hidden_dropout_prob

    def block(prefix: str) -> EncoderBlock:
        attention = SelfAttention(dim, heads, dropout=config.attention_probs_dropout_prob)
        activation = _activation(
            config.hidden_act, source, f"{prefix}.intermediate.intermediate_act_fn"
        )
        mlp = FeedForward(dim, hidden_dim=config.intermediate_size, activation=activation)
        block = EncoderBlock(
            dim,
            dropout=dropout,
            attention=attention,
            feed_forward=mlp,
            norm=norm(),
            norm_first=False,
        )
        for name, part in {
            "attention.self.query": attention.q_proj,
            "attention.self.key": attention.k_proj,
            "attention.self.value": attention.v_proj,
            "attention.output.dense": attention.out_proj,
            "attention.output.LayerNorm": block.attention_norm,
            "intermediate.dense": mlp.up_proj,
            "output.dense": mlp.down_proj,
            "output.LayerNorm": block.feed_forward_norm,
        }.items():
            weights.fill(part, f"{prefix}.{name}")
        return block

    limit = config.max_position_embeddings
    model = SequenceEncoder(config.vocab_size, dim, num_heads=1, num_layers=0, max_length=limit)
    model.layers = MaskedSequential(
        LearnedPositions(limit, dim),
        norm(),
        nn.Dropout(dropout),
        *(block(f"encoder.layer.{index}") for index in range(config.num_hidden_layers)),
    )
    weights.fill(model.embedding, "embeddings.word_embeddings")
    weights.fill(model.layers[1], "embeddings.LayerNorm")
    positions = weights.take("embeddings.position_embeddings.weight")
    first_type = weights.take("embeddings.token_type_embeddings.weight")[0]
    weights.put(model.layers[0].weight, positions + first_type, positions.requires_grad)
    weights.drop("pooler.")
    return model


def _require(config: Any, **supported: object) -> None:
    for option, value in supported.items():
        if (found := getattr(config, option, value)) != value:
            raise ValueError(f"cannot convert {option}={found!r}: only {value!r} is reproduced")


def _activation(name: str, source: nn.Module, path: str) -> nn.Module:
    if name not in _ACTIVATIONS:
        raise ValueError(f"cannot convert the activation {name!r}: only {', '.join(_ACTIVATIONS)}")
    activation, x = _ACTIVATIONS[name](), torch.linspace(-4, 4, 17, device="cpu")
    owner, _, attribute = path.rpartition(".")
    if not torch.allclose(
        activation(x), getattr(source.get_submodule(owner), attribute)(x), 0, 1e-5
    ):
        raise ValueError(f"cannot convert '{path}': it is not the {name!r} that the config names")
    return activation
