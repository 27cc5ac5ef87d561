"""A rank of a communicator among processes, which meet in the folder SOFTWARE_NCCL_FOLDER.

As on a card, a stream that waits for an absent rank never ends, unless its communicator is aborted.
"""

import hashlib
import os
import time
from pathlib import Path

import numpy as np


class Member:
    def __init__(self, card, name, rank, count):
        self.card, self._rank, self._count, self._turn = card, rank, count, 0
        #: While `status` or `cut_off` is set, nothing arrives. NCCL reports only the first.
        self.status, self.cut_off, self.aborted = 0, False, False
        self._folder = Path(os.environ["SOFTWARE_NCCL_FOLDER"], hashlib.sha256(name).hexdigest())
        self._folder.mkdir(exist_ok=True)
        self._await(self._post(b""))

    def all_reduce(self, stream, source, target, reduction):
        stream.drain()
        files = self._post(source.tobytes())

        def finish():
            self._await(files)
            if not self.aborted:
                target[:] = reduction.reduce([np.fromfile(file, np.uint64) for file in files])

        stream.is_held_up = lambda: self._lacks(files)
        stream.submit(finish)

    def _post(self, content):
        """Gives every rank's file of this turn."""
        self._turn += 1
        files = [self._folder / f"{self._turn} {rank}" for rank in range(self._count)]
        (draft := self._folder / f"draft {self._rank}").write_bytes(content)
        draft.rename(files[self._rank])
        return files

    def _lacks(self, files):
        arrived = not (self.status or self.cut_off) and all(map(Path.exists, files))
        return not (arrived or self.aborted)

    def _await(self, files):
        while self._lacks(files):
            time.sleep(0.005)
