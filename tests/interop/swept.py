"""Tiny models of any type, and what transformers makes of their outputs."""

from functools import cache

from loaders import tiny_models, transformers_judge
from program import succeeded


@cache
def tiny(program, name):
    folder = program.fresh_path(name)
    tiny_models.build(name, folder)
    return folder


def scheme(name, **keys):
    return {"quantize": {"scheme": name}} | keys


def judged(program, name, output, source=None):
    """Compares every weight with the source's and with the decoded copy's."""
    decoded = program.fresh_path("decoded")
    succeeded(program.run("convert", output, decoded, "--to", "hf"))
    sources = transformers_judge.open_sources(name, source or tiny(program, name))
    return transformers_judge.judge(sources, output, decoded)


def assert_loads_right(program, name, job, source=None, flags=()):
    output = program.compress(source or tiny(program, name), job, flags=flags)
    assert judged(program, name, output, source) == transformers_judge.Verdict("loads")
    return output
