"""Each process's readings, within a limit on the state disk's room and on descriptors."""

import itertools
import posixpath
import re
import threading
from collections import OrderedDict, defaultdict

from fsmount import names
from fsmount.formats.layout import Content
from fsmount.formats.registry import FORMATS
from fsmount.saving.processes.own_saves import OwnSave, OwnSaves
from fsmount.saving.processes.reading import Copies, Reading, Witness
from fsmount.saving.processes.writers import Writer
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.spill import Share

_MOST_WITH_BYTES, _MOST_WITH_CHECKSUMS = 256, 10_000
_SWEEP_SECONDS = 1.0
_IN_HISTORY = re.compile(r"/\.history/[^/]+(?=/)")


class Readings:
    def __init__(self, engine: Engine) -> None:
        self.copies, self.kept_saves = Copies(engine.spill), Share(engine.spill)
        self.own_saves = OwnSaves(self.copies.most_of_one, engine.spill.capacity // 4)
        self._engine = engine
        self._readings: OrderedDict[tuple[Writer, str], Reading] = OrderedDict()
        self._opened: dict[Writer, set[str]] = {}
        self._last_saved: dict[Writer, str] = {}
        self._first_opened: dict[Writer, str] = {}
        """The path of its latest open, if it had not opened that before."""
        self._lock = threading.Lock()

    def has_opened(self, process: Writer, path: str) -> bool:
        """That very name, for reading."""
        return path in self._opened.get(process, ())

    def note_opened(self, process: Writer, path: str) -> None:
        """For a file whose reading goes by another path."""
        with self._lock:
            self._opened.setdefault(process, set()).add(path)

    def has_just_saved(self, process: Writer, path: str) -> bool:
        return self._last_saved.get(process) == path

    def note_has_saved(self, process: Writer, path: str) -> None:
        with self._lock:
            self._last_saved[process] = path
            self._opened.setdefault(process, set())
        self._engine.workers.repeat("forgetting readers", _SWEEP_SECONDS, self.sweep)

    def note_own_save(self, process: Writer, path: str, save: OwnSave) -> None:
        """It matters only to a process that has read another file."""
        opened = self._opened.get(process, ())
        if len(opened) > (path in opened):
            self.own_saves.add(process, save)

    def of(self, process: Writer, path: str) -> Reading | None:
        return self._readings.get((process, _file_at(path)))

    def note_saved(self, process: Writer, path: str, saved: Reading) -> None:
        """If it had read the file, it now has what it saved."""
        if earlier := self.of(process, path):
            saved.earlier = earlier.in_force
            saved.earlier.earlier = None
            self.put(process, path, saved)

    def open(self, process: Writer, path: str, content: Content, identity: str) -> Witness:
        reading = earlier = self.of(process, path)
        if reading is None or reading.identity != identity:
            reading = Reading(content, identity)
            reading.earlier = earlier and earlier.in_force
        reading.note_reopened()
        self.note_read(process, path, reading)
        return Witness(reading, self.copies)

    def note_read(self, process: Writer, path: str, reading: Reading) -> None:
        """The process has opened the file, and `reading` is what it has from now on."""
        if path.endswith(".nc"):
            reading.may_be_probed = True
            if (earlier := self.of(process, path)) and earlier is not reading:
                reading.displaced, earlier.displaced = earlier, None
            self._first_opened[process] = "" if self.has_opened(process, path) else path
        self.put(process, path, reading)

    def note_probed(self, process: Writer, path: str) -> None:
        """Before NetCDF's library writes a file, it looks for HDF5's signature all over it.

        That must neither replace what the program has read, nor pass for opening an alias.
        """
        if (reading := self.of(process, path)) and reading.may_be_probed:
            before = reading.without_probe()
            with self._lock:
                self._readings[process, _file_at(path)] = before
                if self._first_opened.pop(process, None) == path:
                    self._opened.get(process, set()).discard(path)

    def note_past(self, process: Writer, path: str, content: Content) -> None:
        if reading := self.of(process, path):
            reading.past = content

    def put(self, process: Writer, path: str, reading: Reading) -> None:
        if process.pid:
            with self._lock:
                self._readings[key := (process, _file_at(path))] = reading
                self._readings.move_to_end(key)
                self._opened.setdefault(process, set()).add(path)
            self._engine.workers.repeat("forgetting readers", _SWEEP_SECONDS, self.sweep)
            if len(self._readings) % _MOST_WITH_BYTES == 0:  # each holds a descriptor
                self._engine.workers.spawn("forgetting readers", self.sweep)

    def forget(self, process: Writer, path: str) -> None:
        with self._lock:
            self._readings.pop((process, _file_at(path)), None)

    def note_undone(self, commit: str) -> None:
        """Its author still has the change, and saving again should make it again."""
        self.own_saves.forget(commit=commit)
        with self._lock:
            for key, reading in list(self._readings.items()):
                if reading.commit == commit and reading.earlier:
                    self._readings[key] = reading.earlier

    def sweep(self) -> None:
        ended = {process for process in list(self._opened) if not process.is_running()}
        self.own_saves.forget(ended)
        with self._lock:
            for process in ended:
                self._opened.pop(process, None)
                self._last_saved.pop(process, None)
                self._first_opened.pop(process, None)
            for key in [key for key in self._readings if key[0] in ended] if ended else ():
                del self._readings[key]
            newest_first = [(key[0], each) for key, each in reversed(self._readings.items())]
        room = self.copies.most_at_rest
        for number, reading in enumerate(_by_turns(newest_first)):
            if number >= _MOST_WITH_CHECKSUMS:
                reading.lose()
            elif nbytes := reading.nbytes + (reading.earlier.nbytes if reading.earlier else 0):
                if number >= _MOST_WITH_BYTES or (number and nbytes > room):
                    reading.keep_only_checksums()
                else:
                    room -= nbytes


def present_path(path: str) -> str | None:
    """Of a file in `.history/`."""
    present, count = _IN_HISTORY.subn("", path, count=1)
    return present if count else None


def _by_turns(newest_first: list[tuple[Writer, Reading]]) -> list[Reading]:
    """Each process's newest, then each one's next, so that a busy reader displaces only its own."""
    counts: dict[Writer, itertools.count[int]] = defaultdict(itertools.count)
    return [reading for _, reading in sorted(newest_first, key=lambda pair: next(counts[pair[0]]))]


def _file_at(path: str) -> str:
    """`X.tif` is `X/data.tif`."""
    stem, suffix = names.split_suffix(posixpath.basename(path), FORMATS)
    folder = posixpath.dirname(path)
    return path if stem == "data" or not suffix else posixpath.join(folder, stem, f"data.{suffix}")
