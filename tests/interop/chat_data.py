"""A tiny model with a chat template, and the same conversations in several forms."""

import json
import os
import sys
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

from tiny_models import decoder_config, write_json, write_model

WORDS = ["<unk>", "<s>", "</s>", "system", "user", "assistant", *(f"w{i}" for i in range(150))]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}</s>{% endfor %}"
# Of the 40 rows, the seed chooses 12.
JOB = {"calibration": {"samples": 12, "seed": 3}, "quantize": {"method": "gptq"}}
WITH_PYTHON = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def sentence(seed):
    generator = torch.Generator().manual_seed(seed)
    return " ".join(f"w{i}" for i in torch.randint(150, (6 + seed % 5,), generator=generator))


TRIPLES = [(sentence(i), sentence(100 + i) * (i % 2), sentence(200 + i)) for i in range(40)]
PAIRS = [(f"{task}\n\n{given}" if given else task, answer) for task, given, answer in TRIPLES]
CHATS = [
    [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    for asked, answer in PAIRS
]
MESSAGES = [{"messages": chat} for chat in CHATS]
ALPACA = [dict(zip(("instruction", "input", "output"), each, strict=True)) for each in TRIPLES]
TEXTS = [{"id": i, "text": f"{asked}\n{answer}"} for i, (asked, answer) in enumerate(PAIRS)]


def write_chat_model(folder, template=TEMPLATE):
    write_model(folder, decoder_config())
    tokenizer = Tokenizer(
        models.BPE({w: i for i, w in enumerate(WORDS)}, [], unk_token="<unk>", ignore_merges=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\s+"), "removed")
    tokenizer.add_special_tokens(WORDS[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", config | {"chat_template": template})
    return folder


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def jsonl(path, rows):
    path.write_bytes(as_lines(rows))
