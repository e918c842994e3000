"""Usage: peer_tiktoken.py KIND MODEL INPUTS.json

Prints, as JSON, the ids that the makers' code gives for a list of texts. It runs with
tiktoken-peer on its path.
"""

import json
import sys
from pathlib import Path

import tiktoken
from llama_models.llama3.tokenizer import Tokenizer as Llama3
from llama_models.llama4.tokenizer import Tokenizer as Llama4
from llama_models.tokenizer_utils import load_bpe_file

from kimi_pattern import KIMI_WORDS


def added_tokens(model: Path) -> dict[str, int]:
    listed = json.loads((model / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    return {token["content"]: int(number) for number, token in listed.items()}


def kimi(model: Path):
    """Moonshot's class is Meta's with another pattern and other special tokens."""

    class Kimi(Llama3):
        pat_str = "|".join(KIMI_WORDS)

    tokenizer = Kimi(model / "tiktoken.model")
    ranks = load_bpe_file(model / "tiktoken.model")
    names = {number: text for text, number in added_tokens(model).items()}
    ids = range(len(ranks), len(ranks) + 256)
    special = {names.get(number, f"<|reserved_token_{number}|>"): number for number in ids}
    tokenizer.model = tiktoken.Encoding(
        "kimi", pat_str=Kimi.pat_str, mergeable_ranks=ranks, special_tokens=special
    )
    return lambda text: tokenizer.encode(text, bos=False, eos=False, allowed_special="all")


def glm4(model: Path):
    ranks, special = load_bpe_file(model / "tokenizer.model"), added_tokens(model)
    encoding = tiktoken.Encoding(
        "glm4", pat_str=Llama3.pat_str, mergeable_ranks=ranks, special_tokens=special
    )
    return lambda text: encoding.encode("[gMASK]<sop>" + text, allowed_special="all")


def llama(tokenizer, model: Path):
    allowed = set(added_tokens(model)) if (model / "tokenizer_config.json").exists() else set()
    return lambda text: tokenizer.encode(text, bos=True, eos=False, allowed_special=allowed)


def tekken(model: Path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tokenizer = Tekkenizer.from_file(model / "tekken.json")
    return lambda text: tokenizer.encode(text, bos=True, eos=False)


KINDS = {
    "kimi": kimi,
    "glm4": glm4,
    "llama3": lambda model: llama(Llama3(model / "tokenizer.model"), model),
    "llama4": lambda model: llama(Llama4(model / "tokenizer.model"), model),
    "tekken": tekken,
}

if __name__ == "__main__":
    kind, folder, inputs = sys.argv[1:]
    encode = KINDS[kind](Path(folder))
    print(json.dumps([encode(text) for text in json.loads(Path(inputs).read_text())]))
