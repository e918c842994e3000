"""Usage: peer_modelopt.py DATA CASES

Has Model Optimizer quantize and export each case, on the CPU. Beside the export, `simulated.pt`
holds the logits of that library's own simulation, for the cases that ask for them.
"""

import copy
import json
import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoModelForCausalLM


def configuration(case):
    config = copy.deepcopy(getattr(mtq, case["preset"]))
    if case.get("cache"):
        config["quant_cfg"] += getattr(mtq, case["cache"])["quant_cfg"]
    for pattern, preset in case.get("overrides", {}).items():
        config["quant_cfg"].append({"quantizer_name": f"{pattern}*_quantizer", "enable": False})
        for entry in getattr(mtq, preset)["quant_cfg"] if preset else ():
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                name = pattern + entry["quantizer_name"]
                config["quant_cfg"].append(entry | {"quantizer_name": name})
    return config


def export(case, rows):
    model = AutoModelForCausalLM.from_pretrained(case["source"], dtype="auto")

    def calibrate(model):
        for row in rows:
            model(torch.tensor([row]))

    mtq.quantize(model, configuration(case), calibrate)
    logits = [model(torch.tensor([row])).logits[0] for row in rows if case.get("simulate")]
    export_hf_checkpoint(model, export_dir=case["output"])
    torch.save(logits, Path(case["output"], "simulated.pt"))


if __name__ == "__main__":
    data, cases = (Path(each).read_text() for each in sys.argv[1:])
    rows = [json.loads(line)["input_ids"] for line in data.splitlines()]
    with torch.no_grad():
        for case in json.loads(cases):
            export(case, rows)
