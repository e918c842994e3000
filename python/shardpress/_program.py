"""Runs the installed program, and turns its errors into exceptions."""

import codecs
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

PREFIX = Path(__file__).parent / "prefix"
ERROR_MARK = "shardpress: error: "
REMEDY_MARK = "\n  remedy: "
STOPPED = 75
KEPT_CHARACTERS = 1 << 16


class Error(Exception):
    """A failure that the program reports. `cause` begins with the file that it concerns."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return self.cause + REMEDY_MARK + self.remedy


class InputError(Error):
    """Bad usage or input, for which the program exits with 2."""


class RunError(Error):
    """A failure while running, such as a full disk."""


class CheckFailed(Error):
    """`verify` has found a fault, or `evaluate` a KL above `max_kl`. `report` has the details."""

    def __init__(self, cause: str, remedy: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(cause, remedy)
        self.report = report or {}


class Stopped(Error):
    """The job was stopped by SIGUSR1, and the same call goes on from there."""


def environment() -> dict[str, str]:
    """This Python has the helper's packages, whether or not it is on the PATH."""
    return {"SHARDPRESS_PYTHON": sys.executable} | dict(os.environ)


def error_of(status: int, log: str) -> Error:
    if status == STOPPED:
        return Stopped("the job was stopped", "make the same call again to go on")
    _, mark, message = log.partition(ERROR_MARK)
    cause, has_remedy, rest = message.partition(REMEDY_MARK)
    if not mark or not has_remedy:
        last = "\n".join(log.strip().splitlines()[-20:])
        cause = f"the program or its launcher ended with status {status}:\n{last}"
        return RunError(cause, "see those lines; finished work is kept for the same call")
    return (InputError if status == 2 else RunError)(cause, rest.partition("\n")[0])


def relay(stream: IO[bytes], quiet: bool) -> str:
    """Copies the log to sys.stderr as it comes, where a notebook shows it, and returns its end."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    log = ""
    while block := os.read(stream.fileno(), KEPT_CHARACTERS):
        text = decoder.decode(block)
        log = log[-KEPT_CHARACTERS:] + text
        if not quiet:
            print(text, end="", file=sys.stderr, flush=True)
    return log


def run(arguments: Sequence[str], launcher: Sequence[str], quiet: bool) -> str:
    """Returns the standard output, also where exit code 1 only marks what that says."""
    variables = environment()
    if not quiet and sys.stderr.isatty():
        variables.setdefault("SHARDPRESS_PROGRESS", "bar")
    # Containers run as root, whom Open MPI refuses by default.
    variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = [*launcher, str(PREFIX / "bin/shardpress"), *arguments]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env=variables,
            )
        except OSError as error:
            remedy = "load the site's MPI module" if launcher else "install shardpress again"
            raise InputError(f"{command[0]}: {error.strerror}", remedy) from error
        with process:
            assert process.stderr is not None
            try:
                log = relay(process.stderr, quiet)
            except BaseException:
                # A launcher needs the chance to end its ranks, so this is no SIGKILL.
                process.terminate()
                process.communicate()
                raise
        output.seek(0)
        text = output.read()
    if process.returncode == 0 or (process.returncode == 1 and text and ERROR_MARK not in log):
        return text
    raise error_of(process.returncode, log)


def become(command: list[str]) -> NoReturn:
    # Python ignores these, and the new program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], [*command, *sys.argv[1:]], environment())


def main() -> NoReturn:
    become([str(PREFIX / "bin/shardpress")])


def helper_main() -> NoReturn:
    become([sys.executable, str(PREFIX / "bin/shardpress-ids")])
