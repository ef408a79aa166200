"""Inode numbers, and the kernel's references to them."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fsmount.errors import StaleError
from fsmount.fuse import inodes
from fsmount.fuse.inodes import ROOT, InodeTable
from fsmount.tree.nodes import File, Folder


class PlainFile(File):
    def __init__(self, identity):
        self.identity = identity

    def content(self):
        pytest.fail("numbering a file must not read it")


class MovableFile(PlainFile):
    is_movable = True


FILE = PlainFile("text")


def look_up(table, name, node=FILE, parent=None):
    parent = parent or table.root
    return table.remember(parent, name, node, table.number_for(parent, name, node))


@pytest.fixture
def table():
    return InodeTable(Folder())


def test_an_inode_lasts_until_every_lookup_is_forgotten(table):
    first, second, third = (look_up(table, "a") for _ in range(3))
    assert first is second is third
    table.forget(first.number, 2)
    assert table[first.number] is first
    table.forget(first.number, 1)
    assert (table.get(first.number), len(table)) == (None, 1)
    with pytest.raises(StaleError):
        table[first.number]


def test_forgetting_the_root_or_a_stranger_changes_nothing(table):
    table.forget(ROOT, 100)
    table.forget(12345, 1)
    assert (table[ROOT], len(table)) == (table.root, 1)


def test_a_path_has_the_same_number_after_a_forget_and_in_another_mount(table):
    number = look_up(table, "a").number
    table.forget(number, 1)
    assert look_up(table, "a").number == look_up(InodeTable(Folder()), "a").number == number


def test_numbers_differ_by_folder_name_and_content_and_fit_a_signed_integer(table):
    folders = [table.root, look_up(table, "folder", Folder())]
    names = [*map(str, range(100)), "é", os.fsdecode(b"\xff")]
    nodes = [FILE, PlainFile("other"), Folder()]
    numbers = [table.number_for(f, name, node) for f in folders for name in names for node in nodes]
    assert len(set(numbers)) == len(numbers)
    assert ROOT < min(numbers) <= max(numbers) < 2**63


def test_a_movable_file_keeps_its_number_under_any_name(table):
    folder, draft = look_up(table, "folder", Folder()), MovableFile("draft")
    assert look_up(table, "a.tmp", draft) is look_up(table, "a.npy", draft, folder)
    assert look_up(table, "a.tmp", MovableFile("other")) is not look_up(table, "a.tmp", draft)


def test_an_inode_knows_its_path_after_its_folder_is_forgotten(table):
    folder = look_up(table, "folder", Folder())
    file = look_up(table, "a", parent=folder)
    table.forget(folder.number, 1)
    assert table[file.number].path == "/folder/a"


def test_the_surplus_is_the_oldest_files_that_the_kernel_still_holds(table, monkeypatch):
    monkeypatch.setattr(inodes, "_MOST_FILES", 4)
    look_up(table, "folder", Folder())
    look_up(table, "draft", MovableFile("draft"))
    files = [look_up(table, name) for name in "abcdef"]
    look_up(table, "a")
    assert not table.is_crowded
    look_up(table, "g")
    assert table.is_crowded
    table.forget(files[1].number, 1)
    assert [inode.name for inode in table.surplus()] == ["a", "c"]
    assert (table.is_crowded, table.surplus()) == (False, [])
    assert table[files[0].number] is files[0], "only the kernel may forget it"


def test_lookups_and_forgets_from_many_threads_balance(table):
    kept = look_up(table, "0")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: table.forget(look_up(table, str(n % 3)).number, 1), range(3000)))
    assert (len(table), kept.lookups) == (2, 1)
