"""Judges checkpoints against their source with transformers in float32, and prints JSON."""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig

# Logits for a whole window would be large enough to be mapped afresh, at every step.
TOKENS_AT_ONCE = 128


@dataclass(frozen=True)
class Predictions:
    """A model's predictions of a text, stored before its head makes them a vocabulary wide."""

    states: torch.Tensor
    head: Any

    def log_probabilities(self, tokens: slice) -> torch.Tensor:
        return self.head(self.states[tokens]).log_softmax(-1)


def load(folder: Path) -> Any:
    options = {}
    if hasattr(AutoConfig.from_pretrained(folder), "quantization_config"):
        options["quantization_config"] = CompressedTensorsConfig(dequantize=True)
    model, problems = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    if any(problems.values()):
        raise SystemExit(f"{folder}: does not load cleanly: {problems}")
    # FP4 is decoded to bfloat16 regardless, and transformers forbids a quantized model's float().
    return torch.nn.Module.float(model).eval()


def predict(model: Any, windows: torch.Tensor) -> Predictions:
    """Predicts each token of each window but the first."""
    states = [
        model.base_model(ids[None], use_cache=False).last_hidden_state[0, :-1]
        for ids in tqdm(windows, unit="window", mininterval=10)
    ]
    divisor = getattr(model.config, "logits_scaling", 1)  # Granite has one.
    return Predictions(torch.cat(states) / divisor, model.get_output_embeddings())


def targets_of(windows: torch.Tensor) -> torch.Tensor:
    return windows[:, 1:].reshape(-1, 1)


def compare(own: Predictions, dense: Predictions, targets: torch.Tensor) -> dict[str, float]:
    loss = divergence = 0.0
    for start in range(0, len(targets), TOKENS_AT_ONCE):
        tokens = slice(start, start + TOKENS_AT_ONCE)
        found = own.log_probabilities(tokens)
        loss -= found.gather(1, targets[tokens]).double().sum().item()
        if own is not dense:
            expected = dense.log_probabilities(tokens)
            terms = found.neg_().add_(expected).mul_(expected.exp_())
            divergence += terms.sum(-1).double().sum().item()
    return {"perplexity": math.exp(loss / len(targets)), "kl": divergence / len(targets)}


def reference(
    source: Any, windows: torch.Tensor, cache: Path | None
) -> tuple[Predictions, dict[str, float]]:
    """Returns the source's predictions and its own scores, from `cache` if that file exists."""
    if cache and cache.exists():
        states, scores = torch.load(cache)
        return Predictions(states, source.get_output_embeddings()), scores
    dense = predict(source, windows)
    scores = compare(dense, dense, targets_of(windows))
    if cache:
        unfinished = cache.with_suffix(".unfinished")
        torch.save((dense.states, scores), unfinished)
        unfinished.replace(cache)
    return dense, scores


def read_windows(path: Path) -> torch.Tensor:
    return torch.tensor([json.loads(line)["input_ids"] for line in path.read_text().splitlines()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--token-ids", type=Path, nargs="+", required=True)
    parser.add_argument(
        "--cache",
        action="store_true",
        help="keep the source's last hidden states beside each file of ids, and trust those there",
    )
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    source = load(args.source)
    models = {str(folder): load(folder) for folder in args.checkpoints}
    scores = {}
    for path in args.token_ids:
        windows = read_windows(path)
        dense, own = reference(source, windows, path.with_suffix(".pt") if args.cache else None)
        scores[str(path)] = {str(args.source): own} | {
            folder: compare(predict(model, windows), dense, targets_of(windows))
            for folder, model in models.items()
        }
    print(json.dumps(scores))


if __name__ == "__main__":
    main()
