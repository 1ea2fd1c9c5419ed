"""The linear layers of the common decoders, for planning from config.json where transformers cannot be asked."""

from collections.abc import Iterator

from tunegen.checkpoints.settings import Settings
from tunegen.errors import InvalidValue

Shapes = dict[str, tuple[int, int]]

_DENSE = (
    *("cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text", "glm", "glm4", "granite"),
    *("hunyuan_v1_dense", "llama", "ministral", "ministral3", "mistral", "olmo", "olmo2", "olmo3", "phi3", "qwen2"),
    *("qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_vl_text", "seed_oss"),
    *("smollm3", "stablelm"),
)
_EXPERTS = ("gpt_oss", "minimax_m2", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text")
KNOWN = (*_DENSE, *_EXPERTS)
_JOINED_GATE_UP = ("glm", "glm4", "gpt_oss", "phi3")
MOST_LAYERS = 1024
# transformers' defaults for query and key-value heads. A multimodal model's text_config omits them.
_USUAL_HEADS = {"gemma2": (8, 4), "gemma3_text": (8, 4), "mistral": (32, 8)}


def attention_heads(config: Settings) -> tuple[int, int]:
    """The number of query heads, and of key and value heads."""
    usual_heads, usual_kv_heads = _USUAL_HEADS.get(config.word("model_type"), (None, None))
    heads = config.size("num_attention_heads", "n_head", "n_heads", "num_heads", default=usual_heads)
    return heads, config.size("num_key_value_heads", default=usual_kv_heads or heads)


def linear_layers(config: Settings, nested: bool) -> Shapes:
    """N and K by module name. `nested` is for the text decoder of a multimodal model."""
    kind, hidden = _model_type(config), config.size("hidden_size")
    prefix = "model.language_model.layers" if nested else "model.layers"
    shapes: Shapes = {}
    for index in range(config.size("num_hidden_layers", default=1, most=MOST_LAYERS)):
        block = [*_attention(config, kind, hidden), *_feed_forward(config, kind, hidden, index)]
        shapes |= {f"{prefix}.{index}.{name}": (n, k) for name, n, k in block}
    if config.has("vocab_size"):
        shapes["lm_head"] = (config.size("vocab_size"), hidden)
    return shapes


def _model_type(config: Settings) -> str:
    stated = config.word("model_type") or "".join(config.texts("architectures")[:1]).removesuffix("ForCausalLM")
    for kind in KNOWN:
        if kind.replace("_", "") == stated.lower().replace("_", ""):
            return kind
    raise InvalidValue(f"the layers of model_type {stated!r} are not known from config.json alone; add its safetensors")


def _attention(config: Settings, kind: str, hidden: int) -> Iterator[tuple[str, int, int]]:
    heads, kv_heads = attention_heads(config)
    head = config.size("head_dim", default=256 if kind.startswith("gemma") else hidden // heads)
    rows = {"q_proj": heads * head, "k_proj": kv_heads * head, "v_proj": kv_heads * head}
    for name, n in ({"qkv_proj": sum(rows.values())} if kind == "phi3" else rows).items():
        yield f"self_attn.{name}", n, hidden
    yield "self_attn.o_proj", hidden, heads * head


def _feed_forward(config: Settings, kind: str, hidden: int, index: int) -> Iterator[tuple[str, int, int]]:
    def mlp(parent: str, *width_names: str) -> Iterator[tuple[str, int, int]]:
        width = config.size(next(filter(config.has, width_names), width_names[0]))
        if kind in _JOINED_GATE_UP:
            yield f"{parent}.gate_up_proj", 2 * width, hidden
        else:
            yield from ((f"{parent}.{name}", width, hidden) for name in ("gate_proj", "up_proj"))
        yield f"{parent}.down_proj", hidden, width

    dense_layers = config.values.get("mlp_only_layers")
    is_listed = isinstance(dense_layers, list) and index in dense_layers
    if kind in _DENSE or is_listed or (index + 1) % config.size("decoder_sparse_step", default=1):
        yield from mlp("mlp", "intermediate_size")
        return
    parent = "block_sparse_moe" if kind in ("mixtral", "minimax_m2") else "mlp"
    yield from mlp(f"{parent}.experts.0", "moe_intermediate_size", "intermediate_size")  # one stands for all
    if kind == "qwen2_moe":
        yield from mlp("mlp.shared_expert", "shared_expert_intermediate_size")
