"""Helpers for the tests of other frameworks' formats."""

from program import succeeded, the_error
from tiny_models import read_tensors, same_bytes


def convert(program, source, to, *flags, name="output", **options):
    output = program.fresh_path(name)
    succeeded(program.run("convert", source, output, "--to", to, *flags, **options))
    return output


def refusal(program, source, to, *flags, name="output", **options):
    """The message of a conversion that must fail, and leave no file."""
    output = program.fresh_path(name)
    message = the_error(program.run("convert", source, output, "--to", to, *flags, **options))
    assert not list(output.parent.iterdir())
    return message


def as_plain(program, source, **options):
    return read_tensors(convert(program, source, "hf", **options))


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected)
    assert [
        name
        for name in found
        if not same_bytes(found[name].contiguous(), expected[name].contiguous())
    ] == []
