import dataclasses
import functools
import logging
import time
from pathlib import Path
from typing import Any

import click

from fsmount.config.options import parse_options
from fsmount.errors import UsageError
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
    options = parse_options(option_lists)
    given = options.for_store()
    logging.disable()  # all that it would log is printed below

    address = source and url_of(source)

    def open_recorded(record: recovery.StoreRecord) -> KeyValueStore:
        unset = {name: v for name, v in record["settings"].items() if not getattr(given, name)}
        # SOURCE may carry secrets, which a journal never holds.
        where = source if source and address == record["url"] else record["url"]
        return recovery.open_for_replay(where, dataclasses.replace(given, **unset))

    def is_wanted(record: recovery.StoreRecord) -> bool:
        on_server = options.endpoint and public_url(options.endpoint).rstrip("/")
        is_there = on_server in (None, record["settings"].get("endpoint"))
        return is_there and (not address or urls_overlap(record["url"], address))

    engine = options.new_engine()
    try:
        conflicts: list[dict[str, Any]] = []
        committer = Committer(engine, on_conflict=conflicts.append)
        adopt = functools.partial(recovery.adopt_interrupted, committer, open_recorded, is_wanted)
        problems = Job(options.timeout).run(adopt)
        adopted, damaged = len(committer.pending), len(conflicts)
        Job(options.timeout).run(committer.finish_pending)
    finally:
        engine.close()
    finished = adopted - len(committer.pending) - (len(conflicts) - damaged)
    click.echo(f"Finished {finished} interrupted commit{'s' * (finished != 1)}.")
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
