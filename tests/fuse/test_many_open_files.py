"""500 views, each read a little at a time in turn, under a budget far below their total."""

import contextlib
import itertools

import psutil

from fsmount.store.runtime.engine import MIB
from tests.support.mounts import peak_memory
from tests.support.saving import eventually
from tests.support.unmounted import noise, write_array

MEMORY, SPILL, STEP = 32 * MIB, 16 * MIB, 256 << 10


def test_500_open_files_share_one_budget(tmp_path, mount):
    values = write_array(tmp_path, noise((16, 564, 512)), (16, 64, 256))
    mounted = mount(tmp_path, f"memory={MEMORY}", f"spill_size={SPILL}")
    daemon = psutil.Process(mounted.pid)
    idle, descriptors = peak_memory(mounted.pid), daemon.num_fds()
    with contextlib.ExitStack() as stack:
        paths = (mounted / f"y_{y}-{y + 64}/data.raw" for y in range(500))
        files = [stack.enter_context(path.open("rb", buffering=0)) for path in paths]
        for z, (y, file) in itertools.product(range(0, 16, 4), enumerate(files)):
            assert file.read(STEP) == values[z : z + 4, y : y + 64].tobytes()
        assert daemon.num_fds() < descriptors + 50
        eventually(lambda: daemon.num_threads() < 50)  # a pending read has one, an open file none
        assert mounted.status()["spill"]["used"] <= SPILL
    assert peak_memory(mounted.pid) - idle < 2 * MEMORY
