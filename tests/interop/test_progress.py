"""A terminal gets one bar that updates, and a file gets plain lines."""

import contextlib
import os
import pty
import re

import pytest

from program import started, succeeded
from tiny_models import decoder_config, random_rows, write_model, write_rows

BAR = re.compile(r"\r\[[#-]{20}\] +\d+%  block \d+/12, [a-z]+  \d+ s left\x1b\[K")


@pytest.fixture(scope="module")
def command(program, tmp_path_factory):
    """Gives a job that takes long enough for the bar to be drawn."""
    folder = tmp_path_factory.mktemp("slow")
    config = decoder_config(hidden_size=256, intermediate_size=1024, num_hidden_layers=12)
    model = write_model(folder / "model", config)
    data = write_rows(folder / "ids.jsonl", random_rows([512] * 16))
    return lambda output: program.compress_command(
        model, output, "w4a16-gptq", data, ["--threads", 1]
    )


def shown_in_terminal(command, ranks):
    screen, terminal = pty.openpty()
    shown = b""
    with started(command, ranks, {"TERM": "xterm"}, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux reports the end of a terminal as an error.
            while block := os.read(screen, 4096):
                shown += block
        assert process.wait() == 0
    os.close(screen)
    return shown.decode()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_gets_a_bar_and_the_log_keeps_lines(ranks, command, tmp_path):
    shown = shown_in_terminal(command(tmp_path / "out"), ranks)
    assert BAR.search(shown)
    assert re.findall(r"\] block (\d+)/12: ", shown) == ["12"]
    assert not re.search(r"left\x1b\[K(?!\r)", shown), "a line was printed behind the bar"
    log = (tmp_path / "out/shardpress/log.txt").read_bytes().decode()
    assert len(re.findall(r"\] block \d+/12: ", log)) == 12
    assert not set(log) & {"\r", "\x1b"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_pipe_gets_plain_lines(ranks, program, command, tmp_path):
    result = succeeded(program.start(command(tmp_path / "out"), {"TERM": "xterm"}, ranks=ranks))
    assert "block 1/12: " in result.stderr
    assert "\x1b" not in result.stderr
