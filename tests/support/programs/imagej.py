"""Debian's ImageJ, headless, in one Java process that serves many commands."""

import contextlib
import os
import select
import shutil
import subprocess
from pathlib import Path

import numpy as np

JAR = Path("/usr/share/java/ij.jar")
_ANSWER_SECONDS = 120


class ImageJError(Exception):
    pass


def is_installed():
    return JAR.exists() and shutil.which("java")


class ImageJ:
    def __init__(self, scratch):
        self._dump = Path(scratch) / "plane.f8"
        source = Path(__file__).with_name("ImageJDriver.java")
        quick_start = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        settings = ["-Djava.awt.headless=true", f"-Duser.home={scratch}"]
        self._java = subprocess.Popen(
            ["java", *quick_start, *settings, "-cp", JAR, source],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | {"LC_ALL": "C.UTF-8"},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._java.kill()
        self._java.communicate()

    def open(self, path, *, virtual=False):
        """What ImageJ makes of the file: sizes, calibration, colours."""
        self.facts = self._send("virtual" if virtual else "open", path)
        return self.facts

    def plane(self, number):
        """Counted from 0, channel fastest, then z, then time."""
        self._send("dump", number, self._dump)
        return np.fromfile(self._dump, ">f8").reshape(self.facts["height"], self.facts["width"])

    def planes(self):
        count = self.facts["frames"] * self.facts["slices"] * self.facts["channels"]
        return np.stack([self.plane(number) for number in range(count)])

    def paint(self, plane, y, x, value):
        self._send("paint", plane, y, x, value)

    def save(self, path, byte_order="<"):
        """The desktop program saves with ">"."""
        self._send("save", path, byte_order)

    def _send(self, *words):
        print(*words, sep="\t", file=self._java.stdin, flush=True)
        assert select.select([self._java.stdout], [], [], _ANSWER_SECONDS)[0], "ImageJ is stuck"
        line = self._java.stdout.readline()
        if not line or line.startswith("error="):
            raise ImageJError(line)
        pairs = (field.split("=", 1) for field in line.rstrip("\n").split("\t") if field)
        return {name: _number_or_text(value) for name, value in pairs}


def _number_or_text(text):
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
