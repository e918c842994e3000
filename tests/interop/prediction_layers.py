"""Layers that predict a further token, under the names of each family's releases.

transformers saves none, so each is a copy of one of the model's blocks behind a new projection.
"""

import re
from dataclasses import dataclass, field

import torch

HIDDEN = 128


@dataclass
class Layer:
    # The block that is copied, the copy's prefix, and its attention's last layer.
    block: int
    prefix: str
    last: str = "self_attn.o_proj"
    # The norms of the embedding and the hidden state, and the one or two projections.
    names: tuple = ("enorm", "hnorm", "eh_proj")
    stem: str | None = None
    gain_offset: int = 0
    follows_final_norm: bool = True
    # The streams, and the features that their norm takes at once.
    streams: int = 0
    normed: int = HIDDEN
    # What the copy leaves out.
    lacks: str = "/"
    config: dict = field(default_factory=dict)

    def weight(self, number):
        return f"{self.stem or self.prefix}{self.names[number]}.weight"


QWEN = {"stem": "mtp.", "gain_offset": 1}
QWEN_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden")
LAYERS = {
    "glm4_moe": Layer(1, "model.layers.2."),
    "glm_moe_dsa": Layer(1, "model.layers.2."),
    "glm5_next": Layer(1, "model.language_model.layers.2.", lacks="hc_"),
    "qwen4_exp+other": Layer(
        1,
        "mtp.layers.0.",
        names=(*QWEN_NORMS, "fc_embedding", "fc_hidden"),
        streams=3,
        normed=384,
        **QWEN,
    ),
    "deepseek_v4+released+window": Layer(
        0, "mtp.0.", "attn.wo_b", ("enorm", "hnorm", "e_proj", "h_proj"), streams=4
    ),
    "nemotron_h": Layer(
        2, "mtp.layers.0.", "mixer.o_proj", config={"mtp_layers_block_type": ["attention"]}
    ),
    "minimax_m3_vl": Layer(
        1,
        "language_model.model.mtp.layers.0.transformer_layer.",
        stem="language_model.model.mtp.layers.0.",
        gain_offset=1,
    ),
    "step3p7+other": Layer(
        0,
        "model.layers.2.",
        gain_offset=1,
        follows_final_norm=False,
        config={
            "num_nextn_predict_layers": 1,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ),
    "ernie4_5_moe": Layer(
        0,
        "model.mtp_block.0.",
        names=("emb_norm.0", "hidden_norm.0", "linear_proj.0"),
        stem="model.mtp_",
    ),
}
LAYERS |= dict.fromkeys(
    ["qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe+fused"],
    Layer(1, "mtp.layers.0.", names=(*QWEN_NORMS, "fc"), **QWEN),
)


def with_layer(tensors, layer):
    added = {}
    for name, each in tensors.items():
        found = re.search(rf"layers\.{layer.block}\.(?!{layer.lacks})", name)
        if found:
            added[layer.prefix + name[found.end() :]] = each.clone()
    dtype = max(added.values(), key=torch.numel).dtype
    for number, size in enumerate((HIDDEN, layer.normed)):
        added[layer.weight(number)] = torch.rand(size, dtype=dtype) + 0.5 - layer.gain_offset
    inputs = HIDDEN if layer.streams else 2 * HIDDEN
    for number in range(2, len(layer.names)):
        added[layer.weight(number)] = torch.randn(HIDDEN, inputs, dtype=dtype) / 16
    return tensors | added
