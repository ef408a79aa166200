"""Random sequences of saves, clashes, removals, undos and failures, against a model.

Every byte that a program was told is saved can be read back from its name or from history, and no
element changes that no program changed.
"""

import contextlib
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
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

from fsmount import mount_table
from fsmount.errors import UsageError
from tests.support.needs import IS_LONG
from tests.support.saving import commits, create, noise, shell

SHAPE, CHUNKS = (4, 20, 24), (2, 8, 8)
VIEWS = {".": np.s_[:], "z_1-4/x_3-20": np.s_[1:4, :, 3:20], "flip_y": np.s_[:, ::-1]}
FILES = ["a.txt", "b.lif", "raw/a.txt", "raw/z_1/Results.csv"]
OUTPUTS = ["one.npy", "two.npy"]
EXAMPLES = 40 if IS_LONG else 3
SAVER = """
import sys, numpy as np
for line in sys.stdin:
    try:
        exec(line)
        print("saved", flush=True)
    except OSError:
        print("refused", flush=True)
"""

views, people = st.sampled_from(sorted(VIEWS)), st.integers(0, 1)
files, outputs = st.sampled_from(FILES), st.sampled_from(OUTPUTS)
# Few places, so that writers meet.
strokes = st.tuples(st.integers(0, 2), st.sampled_from([0, 6, 15]), st.sampled_from([0, 5]))


def under(stroke):
    z, y, x = stroke
    return np.s_[z, y : y + 4, x : x + 9]


@dataclass
class State:
    raw: np.ndarray
    named: dict
    """The bytes of ordinary files, and the values of outputs."""

    def copy(self):
        return State(self.raw.copy(), dict(self.named))

    def names_unlike(self, other):
        def text(state, name):
            value = state.named.get(name)
            return (
                value.tobytes() + str(value.shape).encode()
                if name in OUTPUTS and name in state.named
                else value
            )

        return {name for name in FILES + OUTPUTS if text(self, name) != text(other, name)}


@dataclass
class Commit:
    id: str
    before: State
    after: State
    outside_writes: int
    """How many had been made by then."""


class Saver:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-c", SAVER], **pipes)

    def run(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self.process.stdout.readline() == "saved\n"


@pytest.mark.timeout(2400 if IS_LONG else 600)
def test_no_saved_byte_is_lost_and_no_other_changes(s3_proxy, bucket, mount, tmp_path):
    store, names = bucket.zarr_store(), (f"g{number}" for number in itertools.count())
    zarr.create_group(store)
    savers, values = [Saver(), Saver()], itertools.cycle(range(30001, 65535))

    def new_mount():
        options = bucket.options, f"endpoint={s3_proxy.url}", "writable", "ttl=0"
        return mount(bucket.url, *options, state_dir=tmp_path / "state")

    class Machine(RuleBasedStateMachine):
        mounted = new_mount()

        @initialize(shards=st.sampled_from([None, (2, 16, 16)]))
        def begin(self, shards):
            self.name, self.now = next(names), State(noise(SHAPE), {})
            self.array = create(
                store, f"{self.name}/raw", noise(SHAPE), chunks=CHUNKS, shards=shards
            )
            self.before, self.commits, self.outside_writes = self.now.copy(), [], 0
            self.known = {entry["id"] for entry in self.log()}
            self.read = {}
            """By person: the view, and the values that they last read or saved."""
            self.crashes_left = 1

        def path(self, *steps, commit=None):
            top = Machine.mounted / ".history" / commit if commit else Machine.mounted.path
            return top.joinpath(self.name, *steps)

        def log(self):
            return mount_table.ask(Machine.mounted.path, "log", timeout=60)["commits"]

        def copy_in(self, view, new):
            np.save(tmp_path / "new.npy", new)
            target = self.path("raw", view, "data.npy")
            return not shell('cp "$1" "$2"', tmp_path / "new.npy", target, check=False).returncode

        @rule(person=people, view=views)
        def open_a_view(self, person, view):
            assert savers[person].run(
                f"a = np.load(path := {str(self.path('raw', view, 'data.npy'))!r})"
            )
            self.read[person] = view, self.now.raw[VIEWS[view]].copy()

        @precondition(lambda self: self.read)
        @rule(person=people, stroke=strokes)
        def paint_and_save(self, person, stroke):
            person = person if person in self.read else 1 - person
            (view, read), value, place = self.read[person], next(values), under(stroke)
            now = self.now.raw[VIEWS[view]]
            was_saved = savers[person].run(f"a[{place}] = {value}; np.save(path, a)")
            assert was_saved == np.array_equal(now[place], read[place])
            if was_saved:
                now[place] = read[place] = value
            else:
                del self.read[person]
                kept = commits(Machine.mounted)["refused"][-1]["set_aside"]
                assert (np.load(kept)[place] == value).all()

        @rule(stroke=strokes)
        def write_from_outside(self, stroke):
            self.array[under(stroke)] = self.now.raw[under(stroke)] = next(values)
            self.before, self.outside_writes = self.now.copy(), self.outside_writes + 1

        @rule(view=views)
        def copy_over(self, view):
            self.now.raw[VIEWS[view]] = next(values)
            assert self.copy_in(view, self.now.raw[VIEWS[view]])

        @rule(name=files, mode=st.sampled_from(["wb", "ab"]))
        def save_a_file(self, name, mode):
            with self.path(name).open(mode) as file:
                file.write(text := str(next(values)).encode())
            self.now.named[name] = (self.now.named.get(name, b"") if mode == "ab" else b"") + text

        @rule(name=outputs, size=st.integers(1, 3))
        def save_an_output(self, name, size):
            self.now.named[name] = np.full((size, 5), next(values), "u2")
            np.save(tmp_path / "new.npy", self.now.named[name])
            shell('cp "$1" "$2"', tmp_path / "new.npy", self.path(name))

        @precondition(lambda self: self.now.named)
        @rule(data=st.data(), removes=st.booleans())
        def rename_or_remove(self, data, removes):
            old = data.draw(st.sampled_from(sorted(self.now.named)))
            if removes:
                self.path(old).unlink()
                del self.now.named[old]
            else:
                others = [name for name in (FILES if old in FILES else OUTPUTS) if name != old]
                new = data.draw(st.sampled_from(others))
                shell('mv "$1" "$2"', self.path(old), self.path(new))
                self.now.named[new] = self.now.named.pop(old)

        @precondition(lambda self: self.commits)
        @rule(age=st.integers(0, 2))
        def undo(self, age):
            commit = self.commits[max(0, len(self.commits) - 1 - age)]
            elements = commit.before.raw != commit.after.raw
            named = commit.before.names_unlike(commit.after)
            is_overwritten = (self.now.raw != commit.after.raw)[elements].any()
            is_overwritten |= bool(named & self.now.names_unlike(commit.after))
            try:
                mount_table.undo(Machine.mounted.path, commit.id)
            except UsageError:
                is_the_last = commit is self.commits[-1]
                assert not is_the_last or commit.outside_writes < self.outside_writes
                return
            is_undone_already = np.array_equal(self.now.raw[elements], commit.before.raw[elements])
            assert not is_overwritten or is_undone_already
            self.now.raw[elements] = commit.before.raw[elements]
            for name in named:
                self.now.named.pop(name, None)
                self.now.named |= {n: v for n, v in commit.before.named.items() if n == name}
            self.read.clear()  # their next save would bring their own strokes back

        @rule(view=views, at=st.integers(0, 3))
        def meet_a_permanent_error(self, view, at):
            puts, refused = itertools.count(), set()

            def fault(method, key):
                if method == "PUT" and "/c/" in key and next(puts) == at:
                    refused.add(key)
                return 403 if method == "PUT" and key in refused else None

            s3_proxy.fault = fault
            new = np.full_like(self.now.raw[VIEWS[view]], next(values))
            assert not self.copy_in(view, new)
            s3_proxy.fault = lambda method, key: None
            assert commits(Machine.mounted)["pending"] == []

        @precondition(lambda self: self.crashes_left)
        @rule(view=views, at=st.integers(0, 40))
        def crash_in_a_save(self, view, at):
            requests, dying, self.crashes_left = itertools.count(), Machine.mounted, 0

            def fault(method, key):
                if "/c/" in key and next(requests) >= at:
                    dying.kill()
                    return 503
                return None

            s3_proxy.fault, new = fault, self.now.copy()
            new.raw[VIEWS[view]] = next(values)
            was_saved = self.copy_in(view, new.raw[VIEWS[view]])
            dying.remove()
            s3_proxy.wait_until_idle()
            s3_proxy.fault = lambda method, key: None
            Machine.mounted = new_mount()
            if was_saved or np.array_equal(self.array[...], new.raw):
                self.now = new
            self.read.clear()

        @invariant()
        def the_store_and_the_mount_are_the_model(self):
            np.testing.assert_array_equal(self.array[...], self.now.raw)
            assert_shows(self.path(), self.now)
            new = [entry["id"] for entry in self.log() if entry["id"] not in self.known]
            is_changed = (
                self.now.names_unlike(self.before) or (self.now.raw != self.before.raw).any()
            )
            assert len(new) == bool(is_changed)
            self.known.update(new)
            self.commits += [
                Commit(id, self.before, self.now.copy(), self.outside_writes) for id in new
            ]
            self.before = self.now.copy()

        @precondition(lambda self: self.commits)
        @rule(age=st.integers(0, 5))
        def read_from_history(self, age):
            """Only another program's write can make a value unknown, and none is ever wrong."""
            commit = self.commits[max(0, len(self.commits) - 1 - age)]
            may_fail = [OSError] if commit.outside_writes < self.outside_writes else []
            for name, state in ((commit.id, commit.after), (f"{commit.id}-before", commit.before)):
                with contextlib.suppress(*may_fail):
                    assert_shows(self.path(commit=name), state)

    steps = settings(max_examples=EXAMPLES, stateful_step_count=25)
    try:
        run_state_machine_as_test(Machine, settings=steps)
    finally:
        with ThreadPoolExecutor() as pool:
            pool.map(lambda saver: saver.process.communicate(timeout=60), savers)


def assert_shows(folder, state):
    for name in FILES + OUTPUTS:
        assert (folder / name).exists() == (name in state.named), name
    for name, content in state.named.items():
        if name in FILES:
            assert (folder / name).read_bytes() == content
        else:
            np.testing.assert_array_equal(np.load(folder / name), content, strict=True)
    np.testing.assert_array_equal(np.load(folder / "raw/data.npy"), state.raw)
