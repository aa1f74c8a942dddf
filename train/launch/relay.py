"""Carries what the ranks print to a stream that is no file, such as the output of a notebook's cell."""

import codecs
import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import Any, TextIO

PIPE_BYTES = 2**20  # no pipe holds more, so one read empties it


class Relay:
    """A pipe. The ranks write to its `entrance`, and `pass_on` copies from its `exit` to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self.exit, self.entrance = multiprocessing.Pipe(duplex=False)
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_on(self) -> None:
        if self.exit.poll():
            self._stream.write(self._decoder.decode(os.read(self.exit.fileno(), PIPE_BYTES)))
            self._stream.flush()

    def close(self) -> None:
        self.pass_on()
        self.exit.close()
        self.entrance.close()


def divert(stream: Any, entrance: Connection) -> None:
    """In a rank, lead a standard stream into a relay. That catches what C libraries print too."""
    stream.reconfigure(encoding="utf-8", line_buffering=True)
    os.dup2(entrance.fileno(), stream.fileno())
