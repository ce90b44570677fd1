"""From the names that transformers gives to GGUF's."""

import re

_ENDS = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_WITH_POST_NORMS = _IN_LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_NAME = re.compile(r"(?:(?:language_)?model\.){0,2}(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")


def gguf_name(name: str, post_norms: bool = False) -> str:
    """The name that llama.cpp's converter would give. An unknown name stays as it is."""
    if match := _NAME.fullmatch(name):
        layer, module, part = match.groups()
        roles = _ENDS if layer is None else _WITH_POST_NORMS if post_norms else _IN_LAYER
        if module in roles:
            return f"{'' if layer is None else f'blk.{layer}.'}{roles[module]}.{part}"
    return name


def is_unused(name: str) -> bool:
    """An image encoder's tensor, or a saved copy of what the config determines."""
    return _UNUSED.fullmatch(name) is not None
