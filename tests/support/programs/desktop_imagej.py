"""ImageJ with its windows and menus, on a virtual screen, running a macro or under the mouse."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np

from tests.support.needs import require
from tests.support.programs.imagej import JAR, is_installed

_MOST_SECONDS = 120


def run_macro(text, scratch):
    """Gives the lines that the macro passed to `say`. A dialog would stay open, and time it out."""
    macro, said = scratch / "macro.ijm", scratch / "said.txt"
    said.write_text("")
    macro.write_text(
        f'function say(line) {{ File.append("" + line, "{said}"); }}\n'
        f'{text}\nsay("finished");\nrun("Quit");\n'
    )
    # -port0: do not hand the macro to another ImageJ that is running.
    _run_on_a_screen(["ij.ImageJ", "-port0", "-macro", macro], scratch)
    *lines, last = said.read_text().splitlines() or [""]
    assert last == "finished", lines
    return lines


def open_with_the_mouse(start, names, scratch):
    """File > Open in the folder `start`, and a double click on each name. Gives path and pixels."""
    driver = Path(__file__).with_name("MouseDriver.java")
    printed = _run_on_a_screen([driver, start, *names], scratch).splitlines()
    assert printed, "ImageJ opened nothing"
    return Path(printed[0]), np.array([*map(json.loads, printed[1:])]).T


def _run_on_a_screen(arguments, scratch):
    require(is_installed() and shutil.which("xvfb-run"), "ImageJ and Xvfb")
    java = ["java", "-XX:TieredStopAtLevel=1", f"-Duser.home={scratch}", "-cp", JAR]
    command = ["xvfb-run", "--auto-servernum", *java, *arguments]
    with subprocess.Popen(
        command, start_new_session=True, stdout=subprocess.PIPE, text=True
    ) as program:
        try:
            return program.communicate(timeout=_MOST_SECONDS)[0]
        finally:
            if program.poll() is None:
                os.killpg(program.pid, signal.SIGKILL)
