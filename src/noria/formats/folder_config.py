"""A `Config` from the `config.json` that transformers writes."""

from dataclasses import replace
from pathlib import Path

from noria.base.errors import NoriaError
from noria.formats import limits
from noria.formats.config import Config, Layer, Rope
from noria.formats.families import (
    FAMILIES,
    LOCAL_ROPE_BASE,
    Family,
    choose_family,
    every,
    refuse_experts,
)
from noria.formats.fields import Fields
from noria.formats.reading import read_json
from noria.formats.rope import build_rope

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_SHARED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")


def read_settings(path: Path) -> tuple[Family, Fields]:
    """The family, and the settings of the text model with that family's defaults filled in."""
    settings = Fields(path, read_json(path))
    _refuse_quantised(settings)
    if settings.get("model_type") == "gemma3":
        text = settings.section("text_config").values
        settings = Fields(path, {**text, "model_type": "gemma3_text"})
    refuse_experts(settings, "num_local_experts", "num_experts", "n_routed_experts")
    family = choose_family(settings, "model_type", {each.model_type: each for each in FAMILIES})
    return family, Fields(path, {**family.defaults, **settings.values})


def folder_config(family: Family, settings: Fields) -> Config:
    settings.refuse(
        "final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"
    )
    for key in ("hidden_act", "hidden_activation"):
        if key in settings and _ACTIVATIONS.get(settings.text(key)) != family.activation:
            raise settings.unsupported(key)
    width = settings.integer("hidden_size", limits.WIDTH)
    heads = settings.integer("num_attention_heads", width)
    head_width = settings.integer("head_dim", limits.HEAD_WIDTH, width // heads)
    config = Config(
        family=family.name,
        vocabulary_size=settings.integer("vocab_size", limits.VOCABULARY),
        width=width,
        hidden_width=settings.integer("intermediate_size", limits.WIDTH),
        heads=heads,
        kv_heads=settings.integer("num_key_value_heads", heads, heads),
        head_width=head_width,
        trained_context=settings.integer("max_position_embeddings", limits.CONTEXT),
        layers=_layers(family, settings, head_width),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        attention_scale=settings.number("query_pre_attn_scalar", head_width) ** -0.5,
        activation=family.activation,
        norm_offset=family.norm_offset,
        embedding_scale=width**0.5 if family.scales_embedding else 1.0,
    )
    if not family.has_multipliers:
        return config
    return replace(
        config,
        attention_scale=settings.number("attention_multiplier", 1),
        embedding_scale=settings.number("embedding_multiplier", 1),
        residual_scale=settings.number("residual_multiplier", 1),
        logit_scale=1 / settings.number("logits_scaling", 1),
    )


def _refuse_quantised(settings: Fields) -> None:
    method = None
    if "quantization_config" in settings or "quantization" in settings:
        method = settings.section("quantization_config").text("quant_method", "another engine's")
    elif settings.source.with_name("quantize_config.json").exists():
        method = "gptq"
    if method is not None:
        label = method.upper() if method in ("exl2", "exl3", "awq", "gptq", "fp8") else method[:40]
        raise NoriaError(
            f"{settings.source.parent} holds weights in {label} quantisation, which is not "
            "supported. Fetch a GGUF of the same model: Q4_K_M for 4 bits, Q6_K for 6, Q8_0 for 8."
        )


def _layers(family: Family, settings: Fields, head_width: int) -> tuple[Layer, ...]:
    depth = settings.integer("num_hidden_layers", limits.LAYERS)
    rotates = [True] * depth
    if family.ropeless_every and "no_rope_layers" in settings:
        rotates = settings.items("no_rope_layers", depth)  # despite its name, 1 means rope
    elif family.ropeless_every:
        period = settings.integer("no_rope_layer_interval", limits.LAYERS, family.ropeless_every)
        rotates = [not is_ropeless for is_ropeless in every(period, depth)]

    window = None
    has_window = family.has_window and settings.flag("use_sliding_window", True)
    if has_window and "sliding_window" in settings:
        window = settings.integer("sliding_window", limits.CONTEXT)
    ropes = {kind: _rope(family, settings, kind, head_width) for kind in (_LOCAL, _GLOBAL)}
    return tuple(
        Layer(ropes[kind] if has_rope else None, window if kind == _LOCAL else None)
        for kind, has_rope in zip(_layer_kinds(family, settings, rotates), rotates, strict=True)
    )


def _layer_kinds(family: Family, settings: Fields, rotates: list[bool]) -> list[str]:
    depth = len(rotates)
    if "layer_types" in settings:
        kinds = settings.items("layer_types", depth)
        if any(kind not in (_LOCAL, _GLOBAL) for kind in kinds):
            raise settings.unsupported("layer_types")
        return kinds
    if family.global_every:
        period = settings.integer("sliding_window_pattern", limits.LAYERS, family.global_every)
        is_global = every(period, depth)
    elif family.ropeless_every:
        is_global = rotates
    else:
        first_local = settings.integer("max_window_layers", limits.LAYERS, 0, least=0)
        is_global = [index < first_local for index in range(depth)]
    return [_GLOBAL if each else _LOCAL for each in is_global]


def _rope(family: Family, settings: Fields, kind: str, head_width: int) -> Rope:
    """transformers 5 keeps all in `rope_parameters`; before, the base lay beside `rope_scaling`."""
    shared = {key: settings.get(key) for key in _SHARED_ROPE_KEYS}
    own = settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
    is_by_kind = _LOCAL in own or _GLOBAL in own
    if is_by_kind:
        own = own.section(kind)
    if family.global_every and kind == _LOCAL:
        shared["rope_theta"] = settings.get("rope_local_base_freq", LOCAL_ROPE_BASE)
        own = own if is_by_kind else replace(own, values={})
    values = {**shared, "rope_type": own.get("type"), **own.values}
    if "original_max_position_embeddings" in settings:
        values["original_max_position_embeddings"] = settings.get(
            "original_max_position_embeddings"
        )
    rope = replace(own, values=values)
    if (share := rope.number("partial_rotary_factor", 1)) > 1:
        raise rope.invalid("partial_rotary_factor", "at most 1")
    return build_rope(rope, int(head_width * share), adjacent=False)
