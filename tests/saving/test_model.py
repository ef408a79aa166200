"""Random sequences of file operations, against a NumPy model."""

import contextlib
import io
import itertools
import os

import numpy as np
import tifffile
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import fsmount
from tests.support.needs import IS_LONG
from tests.support.saving import commits, create, noise

SHAPE = (6, 30, 37)
VIEWS = {
    ".": lambda a: a,
    "z_1-5/x_3-30": lambda a: a[1:5, :, 3:30],
    "flip_y/x_0-37_step2": lambda a: a[:, ::-1, ::2],
    "transpose_x+z+y": lambda a: a.transpose(2, 0, 1),
    "z_2": lambda a: a[2],
}
views = st.sampled_from(sorted(VIEWS))
seeds = st.integers(0, 2**16)
fractions = st.floats(0, 1, exclude_max=True)
EXAMPLES = 300 if IS_LONG else 5


class OpenFile:
    """What has been written through one descriptor or mapping, and not yet committed."""

    def __init__(self, path, view, is_mapped):
        self.select = VIEWS[view]
        self.values, self.is_set = np.zeros(SHAPE, "u2"), np.zeros(SHAPE, bool)
        self.mapped = np.load(path, mmap_mode="r+") if is_mapped else None
        self.descriptor = None if is_mapped else os.open(path.with_name("data.raw"), os.O_RDWR)

    def write(self, at, values):
        where = np.unravel_index(range(at, at + len(values)), self.select(self.values).shape)
        self.select(self.values)[where], self.select(self.is_set)[where] = values, True
        if self.mapped is None:
            os.pwrite(self.descriptor, values.tobytes(), 2 * at)
            assert os.pread(self.descriptor, values.nbytes, 2 * at) == values.tobytes()
        else:
            self.mapped[where] = values
            assert (self.mapped[where] == values).all()

    def fsync(self):
        os.fsync(self.descriptor) if self.mapped is None else self.mapped.flush()

    def close(self):
        if self.mapped is None:
            os.close(self.descriptor)
        self.mapped = None

    def commit_to(self, model):
        model[self.is_set] = self.values[self.is_set]
        self.is_set[...] = False


def test_the_mount_agrees_with_a_numpy_model(mount, tmp_path):
    store, names = tmp_path / "store", (f"a{number}" for number in itertools.count())
    zarr.create_group(store)

    def new_mount():
        return mount(store, "writable", "ttl=0", state_dir=tmp_path / "state")

    class Machine(RuleBasedStateMachine):
        mounted, file, name, read_only = new_mount(), None, None, None

        @initialize(shards=st.sampled_from([None, (4, 32, 32)]))
        def create_array(self, shards):
            self.name, self.model = next(names), noise(SHAPE)
            self.array = create(store, self.name, self.model, chunks=(2, 16, 16), shards=shards)
            self.states, self.read_only = [], mount(store / self.name, "ttl=3600")
            # A mapped store of the value that the page already has is invisible, so none repeats.
            self.fresh_values = itertools.count(30000)
            self.may_remount = True

        def path(self, view, name):
            return Machine.mounted / self.name / view / name

        @precondition(lambda self: self.file is None)
        @rule(view=views, is_mapped=st.booleans())
        def open(self, view, is_mapped):
            self.file = OpenFile(self.path(view, "data.npy"), view, is_mapped)

        @precondition(lambda self: self.file is not None)
        @rule(start=fractions, count=st.sampled_from([1, 7, 2048, 5000]))
        def write(self, start, count):
            size = self.file.select(self.model).size
            at = int(start * size)
            self.file.write(at, np.full(min(count, size - at), next(self.fresh_values), "u2"))

        @precondition(lambda self: self.file is not None)
        @rule()
        def fsync(self):
            self.file.fsync()
            self.file.commit_to(self.model)

        @precondition(lambda self: self.file is not None)
        @rule()
        def close(self):
            self.file.close()
            self.file.commit_to(self.model)
            self.file = None

        @rule(view=views, seed=seeds, way=st.sampled_from(["npy", "tif", "rename", "unlink"]))
        def save_over(self, view, seed, way):
            new = noise(VIEWS[view](self.model).shape, seed)
            self.path(view, "data.tif" if way == "tif" else "data.npy").read_bytes()  # so, no clash
            if way == "tif":
                tifffile.imwrite(self.path(view, "data.tif"), new, photometric="minisblack")
            elif way == "rename":
                np.save(self.path(view, ".tmp.npy"), new)
                os.replace(self.path(view, ".tmp.npy"), self.path(view, "data.npy"))
            else:
                if way == "unlink":
                    self.path(view, "data.npy").unlink()
                np.save(self.path(view, "data.npy"), new)
            VIEWS[view](self.model)[...] = new

        @rule(z=st.integers(0, 5), y=st.integers(0, 29), seed=seeds)
        def write_from_outside(self, z, y, seed):
            self.model[z, y : y + 9] = noise(SHAPE[2], seed)
            self.array[z, y : y + 9] = self.model[z, y : y + 9]

        @precondition(lambda self: self.file is None)
        @rule(how=st.sampled_from(["rechunk", "retype", "shrink", "rewrite"]), seed=seeds)
        def replace_from_outside(self, how, seed):
            """A Python array that was opened before is wholly old, wholly new or an error."""
            opened, old = fsmount.open(store, self.name), self.model
            self.model = noise(SHAPE, seed)
            if how == "rewrite":
                self.array[...] = self.model
            elif how == "shrink":
                self.array.resize((3, *SHAPE[1:]))
            else:
                values = self.model.astype("i2" if how == "retype" else "u2")
                chunks = (1 + seed % 3, 16, 8)
                self.array = create(store, self.name, values, chunks=chunks, overwrite=True)
            now = self.array[...]
            with contextlib.suppress(fsmount.ConflictError):
                found = opened.read()
                assert any(np.array_equal(found, each) for each in (old, now))
            for path in (self.path(".", "data.npy"), self.read_only / "data.npy"):
                np.testing.assert_array_equal(np.load(path), now, strict=True)
            if how in ("retype", "shrink"):  # the other rules need the first shape and type
                self.array = create(
                    store, self.name, self.model, chunks=(2, 16, 16), overwrite=True
                )

        @rule(view=views)
        def read_on_a_read_only_mount(self, view):
            """Within `ttl` it may be any state that the array has had, but no blend."""
            path, states = self.read_only / view / "data.npy", self.states
            try:
                content = path.read_bytes()
            except OSError:  # neither could be had, and so the next open is new
                content, states = path.read_bytes(), [self.model]
            read = np.load(io.BytesIO(content))
            assert any(np.array_equal(read, VIEWS[view](state)) for state in states)

        @rule(view=views)
        def read_through_another_view(self, view):
            read = tifffile.imread(self.path(view, "data.tif"))
            np.testing.assert_array_equal(read, VIEWS[view](self.model))

        @precondition(lambda self: self.file is None)
        @rule(view=views)
        def reopen_and_read(self, view):
            read = np.load(self.path(view, "data.npy"))
            np.testing.assert_array_equal(read, VIEWS[view](self.model))

        @precondition(lambda self: self.file is None and self.may_remount)
        @rule()
        def remount(self):
            self.may_remount = False
            assert commits(Machine.mounted)["refused"] == []
            Machine.mounted.unmount()
            Machine.mounted = new_mount()

        @invariant()
        def the_store_is_the_model(self):
            np.testing.assert_array_equal(self.array[...], self.model)
            self.states.append(self.model.copy())

        def teardown(self):
            if self.file:
                self.file.close()
            if self.read_only:
                self.read_only.remove()

    run_state_machine_as_test(
        Machine, settings=settings(max_examples=EXAMPLES, stateful_step_count=30)
    )
