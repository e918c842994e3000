"""Copies a model, with a head that is a tensor of its own."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.config.tie_word_embeddings = False
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.output)
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
