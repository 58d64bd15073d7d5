"""Follows the file of --lora-file."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from arriero.errors import OptionError, Setting
from arriero.planning.adapters import MAX_LIST_BYTES, AdapterEntry, decode_entries

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class AdapterFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries = self._read()
        """The last good list."""

    def follow(self, on_change: Callable[[], None], stop: threading.Event) -> None:
        """Polls on a thread, as a network volume may block and the kubelet swaps a symlink."""

        def poll() -> None:
            previous = reported = None
            while not stop.wait(POLL_SECONDS):
                try:
                    entries = self._read()
                except OptionError as error:
                    # A problem that is seen only once may be half of a write.
                    if str(error) == previous != reported:
                        log.warning("The last list of adapters stays in force. %s", error)
                        reported = previous
                    previous = str(error)
                    continue
                previous = reported = None
                if entries != self.entries:
                    self.entries = entries
                    on_change()

        threading.Thread(target=poll, name="lora-file", daemon=True).start()

    def _read(self) -> list[AdapterEntry]:
        named = Setting("lora_file"), f' names "{self._path}"'
        try:
            with self._path.open("rb") as file:
                data = file.read(MAX_LIST_BYTES + 1)
        except OSError as error:
            problem = f", which cannot be read ({error.strerror}); name a file with a JSON list."
            raise OptionError(*named, problem) from None
        if len(data) > MAX_LIST_BYTES:
            raise OptionError(*named, f", which has over {MAX_LIST_BYTES} bytes; shorten it.")
        try:
            return decode_entries(data)
        except OptionError as error:
            raise OptionError(*named, ": ", *error.parts) from None
