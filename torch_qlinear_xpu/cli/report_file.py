"""The `--report` option, with which several commands write their output to one file."""

import argparse
import contextlib
import io
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


def add_report_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="also append the output to FILE, to attach it to a bug report"
    )


class _Tee(io.TextIOBase):
    def __init__(self, *streams: TextIO) -> None:
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
            stream.flush()  # a driver fault must not lose the lines before it
        return len(text)


@contextlib.contextmanager
def copy_output_to(path: Path | None) -> Iterator[None]:
    if path is None:
        yield
        return
    try:
        file = path.open("a", encoding="utf-8")
    except OSError as error:
        sys.exit(f"--report is {str(path)!r}, which cannot be opened for appending: {error.strerror}")
    with file, contextlib.redirect_stdout(_Tee(sys.stdout, file)):
        try:
            yield
        except Exception:
            traceback.print_exc(file=file)
            raise
