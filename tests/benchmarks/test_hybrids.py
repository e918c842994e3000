"""The count of operations for generated models with scans and experts."""

from hybrids import needed_operations

CONFIG = {
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*E",
    "num_attention_heads": 2,
    "head_dim": 3,
    "mamba_num_heads": 2,
    "mamba_head_dim": 4,
    "ssm_state_size": 5,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
}
TENSORS = [
    ("layers.0.norm", [6], "gain", None),
    ("layers.0.in_proj", [9, 6], "linear", 0),
    ("layers.0.in_proj_z", [3, 6], "linear", 0),
    ("layers.0.in_proj_a", [1, 6], "dense_linear", 0),
    ("layers.2.gate", [2, 6], "router", None),
    ("layers.2.experts.0.up_proj", [3, 6], "linear", 1),
    ("layers.2.experts.0.down_proj", [6, 3], "linear", 2),
]


def test_experts_see_their_share_and_a_site_has_one_hessian():
    tensors = [
        {"name": f"model.{name}.weight", "shape": shape, "role": role, "site": site}
        for name, shape, role, site in TENSORS
    ]
    # By hand, for 10 tokens, of which an expert gets 5. The last down projection is not run.
    assert needed_operations(CONFIG, tensors, samples=2, length=5) == {
        "linear layers": 2 * 10 * (54 + 18 + 6 + 12) + 2 * 5 * 18,
        "Hessians": 10 * 36 + 5 * 36 + 5 * 9,
        "factorizations": 72 + 72 + 9,
        "solves": 15 * 36 + 6 * 9,
        "causal attention": 4 * 300 // 2,
        "scans": 10 * 2 * 2 * 40,
    }
