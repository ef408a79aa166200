import dataclasses
import functools
import logging
import time
from pathlib import Path
from typing import Any

import click

from fsmount.config.mount_file import plan_mount
from fsmount.config.options import Options, given_options
from fsmount.errors import UsageError
from fsmount.saving.drafts.parking import list_parked
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.opening import url_of
from fsmount.store.location import public_url, urls_overlap
from fsmount.store.runtime.jobs import Job
from fsmount.store.writing.transactions import recovery
from fsmount.store.writing.transactions.committer import Committer
from fsmount.store.writing.transactions.set_aside import list_set_aside


@click.command()
@click.argument("source", required=False)
@click.option("-o", "option_lists", multiple=True, metavar="OPTS", help="Such as state_dir=DIR.")
def recover(source: str | None, option_lists: tuple[str, ...]) -> None:
    """Finish interrupted commits, to SOURCE or to anywhere, and list saves that were set aside."""
    plan = plan_mount(source or "/", given_options(option_lists))
    options, places = (
        plan.options,
        [(each.source, each.options) for each in plan.datasets or [plan]],
    )
    logging.disable()  # all that it would log is printed below

    def place_of(record: recovery.StoreRecord) -> tuple[str, Options] | None:
        for where, its in places:
            server = its.endpoint and public_url(its.endpoint).rstrip("/")
            is_there = server in (None, record["settings"].get("endpoint"))
            if is_there and (not source or urls_overlap(record["url"], url_of(where))):
                return where, its
        return None

    def open_recorded(record: recovery.StoreRecord) -> KeyValueStore:
        # One commit can reach other places too. SOURCE may carry secrets, which a journal lacks.
        where, its = place_of(record) or ("/", dataclasses.replace(options, endpoint=None))
        given, where = its.for_store(), where if url_of(where) == record["url"] else record["url"]
        unset = {name: v for name, v in record["settings"].items() if not getattr(given, name)}
        return recovery.open_for_replay(where, dataclasses.replace(given, **unset))

    engine = options.new_engine()
    try:
        conflicts: list[dict[str, Any]] = []
        committer = Committer(engine, on_conflict=conflicts.append)
        adopt = functools.partial(recovery.adopt_interrupted, committer, open_recorded, place_of)
        problems = Job(options.timeout).run(adopt)
        adopted, damaged = len(committer.pending), len(conflicts)
        Job(options.timeout).run(committer.finish_pending)
    finally:
        engine.close()
    finished = adopted - len(committer.pending) - (len(conflicts) - damaged)
    click.echo(f"Finished {finished} interrupted commit{'s' * (finished != 1)}.")
    left = len([*committer.journal_folder.glob("*.journal")]) - len(committer.pending)
    if others := max(0, left - len(problems)):
        click.echo(f"Left {others} for another source or server, or to a program that is running.")
    _show_set_aside(options.state_dir)
    problems += [f"{entry.journal.path.name}: {entry.reason}" for entry in committer.pending]
    problems += [report["reason"] for report in conflicts[damaged:]]
    if problems:
        raise UsageError(f"not every commit could be finished: {'; '.join(problems)}")


def _show_set_aside(state_dir: Path) -> None:
    for path, note in list_set_aside(state_dir):
        click.echo(f"\nSet aside: {click.format_filename(path)}")
        if note:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(note["time"]))
            whose = f"{note.get('program')} (pid {note.get('pid')}, uid {note.get('uid')})"
            click.echo(click.format_filename(f"  {when}, {note.get('path')}, from {whose}"))
            click.echo(click.format_filename(f"  {note['reason']}"))
    for path, note in list_parked(state_dir):
        click.echo(f"\nWaiting: {click.format_filename(path)}")
        click.echo(click.format_filename(f"  {note['path']}, until it is mounted writable again"))
