"""Turns what was measured of a vLLM class into the table's rules and sets."""

import re
from itertools import count

from loaders.table import Row
from loaders.transformers_names import starred
from loaders.vllm_judge import Description


def expression(pattern: str) -> str:
    return "^" + r"\.".join(r"(\d+)" if part == "*" else part for part in pattern.split("."))


def replacement(pattern: str) -> str:
    numbers = count(1)
    return re.sub(r"\*", lambda _: f"${{{next(numbers)}}}", pattern)


class Spellings:
    """Some releases name their blocks as transformers does, and others as it saves them."""

    def __init__(self, names: dict[str, str]) -> None:
        pairs = [(starred(a).partition("*"), starred(b).partition("*")) for a, b in names.items()]
        self.prefixes = {saved[0]: own[0] for saved, own in pairs if saved[1] and own[1]}

    def of(self, pattern: str) -> list[str]:
        prefix, star, rest = pattern.partition("*")
        return sorted({pattern, self.prefixes.get(prefix, prefix) + star + rest})


def rule(spelling: str, names: list[str]) -> Row:
    return {
        "from": [expression(spelling) + r"\."],
        "to": [replacement(each) + "." for each in names],
    }


def rules_of(description: Description, spellings: Spellings, mixtures: set[str]) -> list[Row]:
    """Only for names that vLLM does not find by itself."""
    renames: dict[str, list[str]] = {}
    for module, lookup in description.lookups.items():
        if lookup.experts:
            block = module.partition("*")[0]
            name = lookup.parts[0].rsplit(".", 2)[0] if lookup.parts else lookup.layer
            renames |= {each: [name] for each in sorted(mixtures) if each.startswith(block)}
        elif not lookup.plain_name_works:
            # A fused layer may have a part that the checkpoint lacks, which must be listed too.
            renames[module] = lookup.parts or [lookup.layer]
    return [
        rule(spelling, names)
        for module, names in renames.items()
        for spelling in spellings.of(module)
        if [spelling] != names and spelling.count("*") == names[0].count("*")
    ]


def fused_sets(description: Description) -> list[list[str]]:
    """As the ends of names, after the block's number."""
    sets = []
    for modules in description.fused:
        blocks, _, tails = zip(*(module.rpartition("*.") for module in modules), strict=True)
        is_expert = any(
            each in description.lookups and description.lookups[each].experts for each in modules
        )
        if len(set(blocks)) == 1 and blocks[0] and not is_expert and list(tails) not in sets:
            sets.append(list(tails))
    return sets


def section_of(description: Description, names: dict[str, str], mixtures: set[str]) -> Row:
    """`names` maps modules to those of transformers; `mixtures` are the outputs' starred paths."""
    if description.error:
        return {}
    spellings = Spellings(names)
    dense = [module for module in description.dense_only if "*" in module]
    loader = {
        "class": description.model_class,
        "rules": rules_of(description, spellings, mixtures),
        "dense": sorted({each for module in dense for each in spellings.of(module)}),
    }
    loader = {key: value for key, value in loader.items() if value}
    return {"classes": [loader], "fused": fused_sets(description)}
