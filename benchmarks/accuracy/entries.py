"""What the accuracy benchmark compares: our jobs and the peer's recipes, by stored format."""

from dataclasses import dataclass, field

from jobs import GROUP_SIZE

Settings = dict[str, str | float]


@dataclass(frozen=True)
class Ours:
    title: str
    recipe: str | None
    """What `shardpress compress` gets through --job."""
    settings: Settings = field(default_factory=dict)
    """What it gets through --set."""


@dataclass(frozen=True)
class Peer:
    title: str
    recipe: str
    """A function of peer_recipes.py."""
    settings: Settings
    """That function's arguments."""
    smoothing: "Peer | None" = None
    """A recipe to run first. llm-compressor gives each modifier a pass of its own by default, so
    it makes no difference to run this one apart, once for all the entries that start with it."""


Entry = Ours | Peer


@dataclass(frozen=True)
class Format:
    title: str
    entries: dict[str, Entry]


W4A16: Settings = {"scheme": "W4A16"}
NVFP4: Settings = {"scheme": "NVFP4A16"}
SEARCH: Settings = {"search": True}
GROUPS: Settings = {"quantize.group_size": GROUP_SIZE}
WEIGHTS_ONLY: Settings = {"quantize.scheme": "NVFP4A16"}
ROTATED: Settings = {"rotate": "{}"}
WRITTEN: Settings = {"calibration.generate": "{}"}
AWQ = Peer("AWQ", "awq", W4A16)

FORMATS = {
    "w4a16": Format(
        f"W4A16, symmetric, groups of {GROUP_SIZE}",
        {
            "peer-w4a16-gptq": Peer("GPTQ", "gptq", W4A16),
            "peer-w4a16-imatrix-gptq": Peer("GPTQ, `imatrix_mse`", "gptq", W4A16 | SEARCH),
            "peer-w4a16-awq": Peer("AWQ", "rtn", W4A16, AWQ),
            "peer-w4a16-awq-gptq": Peer("AWQ, GPTQ", "gptq", W4A16, AWQ),
            "peer-w4a16-awq-imatrix-gptq": Peer(
                "AWQ, GPTQ, `imatrix_mse`", "gptq", W4A16 | SEARCH, AWQ
            ),
            "peer-w4a16-autoround-light": Peer(
                'AutoRound, "light": 50 iterations', "autoround", W4A16 | {"iters": 50, "lr": 5e-3}
            ),
            "peer-w4a16-autoround": Peer(
                "AutoRound, 200 iterations", "autoround", W4A16 | {"iters": 200}
            ),
            "w4a16-awq": Ours(
                "AWQ",
                None,
                {"smooth.method": "awq", "quantize.scheme": "W4A16", "quantize.method": "rtn"}
                | GROUPS,
            ),
            "w4a16-gptq": Ours("GPTQ", "w4a16-gptq", GROUPS),
            "w4a16-best": Ours("best", "w4a16-best", GROUPS),
            "w4a16-rotated": Ours("best, rotated", "w4a16-best", GROUPS | ROTATED),
            "w4a16-all": Ours(
                "best, rotated, with its own samples", "w4a16-best", GROUPS | ROTATED | WRITTEN
            ),
        },
    ),
    "nvfp4": Format(
        "NVFP4A16",
        {
            "peer-nvfp4-gptq": Peer("GPTQ", "gptq", NVFP4),
            "peer-nvfp4-imatrix-gptq": Peer(
                "GPTQ, `nvfp4_expanded_imatrix`", "gptq", NVFP4 | SEARCH
            ),
            "nvfp4-best": Ours("best", "nvfp4-best", WEIGHTS_ONLY),
            "nvfp4-written": Ours(
                "best, with its own samples", "nvfp4-best", WEIGHTS_ONLY | WRITTEN
            ),
            "nvfp4-all": Ours(
                "best, rotated, with its own samples",
                "nvfp4-best",
                WEIGHTS_ONLY | ROTATED | WRITTEN,
            ),
        },
    ),
    "w3a16": Format(
        f"W3A16, symmetric, groups of {GROUP_SIZE}",
        {"w3a16-best": Ours("best", "w3a16-best", GROUPS)},
    ),
    "mixed": Format("Mixed", {"150mb": Ours("150 MB", None, {"target_size": "150MB"})}),
    "2of4": Format(
        "2:4, stored dense",
        {
            "peer-2of4-sparsegpt": Peer("SparseGPT", "sparsegpt", {"pattern": "2:4"}),
            "2of4-sparsegpt": Ours(
                "SparseGPT", None, {"prune.method": "sparsegpt", "prune.pattern": "2:4"}
            ),
            "2of4-best": Ours("best", "2of4-best"),
        },
    ),
    "w8a8": Format(
        "W8A8",
        {
            # The modifier's default strength is 0.5, but its examples pass 0.8.
            "peer-w8a8-smoothquant": Peer(
                "SmoothQuant, strength 0.8", "smoothquant", {"scheme": "W8A8", "strength": 0.8}
            ),
            "peer-w8a8-smoothquant-half": Peer(
                "SmoothQuant, strength 0.5", "smoothquant", {"scheme": "W8A8", "strength": 0.5}
            ),
            "w8a8-smoothquant": Ours(
                "SmoothQuant",
                None,
                {
                    "smooth.method": "smoothquant",
                    "quantize.scheme": "W8A8",
                    "quantize.method": "rtn",
                },
            ),
        },
    ),
}

ENTRIES = {name: entry for group in FORMATS.values() for name, entry in group.entries.items()}
