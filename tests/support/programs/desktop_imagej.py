"""ImageJ with its windows and menus, on a virtual screen, running one macro."""

import os
import shutil
import signal
import subprocess

from tests.support.needs import require
from tests.support.programs.imagej import JAR, is_installed

_MOST_SECONDS = 120


def run_macro(text, scratch):
    """Gives the lines that the macro passed to `say`. A dialog would stay open, and time it out."""
    require(is_installed() and shutil.which("xvfb-run"), "ImageJ and Xvfb")
    macro, said = scratch / "macro.ijm", scratch / "said.txt"
    said.write_text("")
    macro.write_text(
        f'function say(line) {{ File.append("" + line, "{said}"); }}\n'
        f'{text}\nsay("finished");\nrun("Quit");\n'
    )
    java = ["java", "-XX:TieredStopAtLevel=1", f"-Duser.home={scratch}", "-cp", JAR, "ij.ImageJ"]
    # -port0: do not hand the macro to another ImageJ that is running.
    command = ["xvfb-run", "--auto-servernum", *java, "-port0", "-macro", macro]
    with subprocess.Popen(command, start_new_session=True) as program:
        try:
            program.wait(_MOST_SECONDS)
        finally:
            if program.poll() is None:
                os.killpg(program.pid, signal.SIGKILL)
    *lines, last = said.read_text().splitlines() or [""]
    assert last == "finished", lines
    return lines
