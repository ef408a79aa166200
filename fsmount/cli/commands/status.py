import errno
import json
import time
from collections.abc import Iterator
from typing import Any

import click

from fsmount import mount_table
from fsmount.errors import UsageError
from fsmount.names import printable, spell_size

_ANSWER_SECONDS = 10
_REQUESTS_SHOWN, _DENIALS_SHOWN = 5, 20


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--json", "as_json", is_flag=True, help="For programs.")
def status(folder: str, as_json: bool) -> None:
    """Show a mount's caches, traffic, commits and recent errors."""
    point = mount_table.containing_mount(mount_table.resolve(folder))
    try:
        report = mount_table.ask(point, "status", timeout=_ANSWER_SECONDS)
    except PermissionError:
        raise UsageError(f"{point} is another user's mount, and you may not read it") from None
    except OSError as error:
        if error.errno != errno.ENOTCONN:
            raise
        raise UsageError(f"the daemon has died; mount again, or fsmount unmount {point}") from None
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    click.echo(click.format_filename(point))
    for label, text in _rows(report):
        click.echo(f"  {label + ':':12}{printable(text)}")


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    memory, spill, traffic = report["memory"], report["spill"], report["traffic"]
    yield "source", f"{report['source']} ({'writable' if report['writable'] else 'read-only'})"
    for name, dataset in report["datasets"].items():
        address = "/".join(filter(None, (dataset["source"], dataset["view"])))
        address += f" at {dataset['endpoint']}" if dataset.get("endpoint") else ""
        state = "writable" if dataset["writable"] else "read-only"
        state = f"unavailable: {dataset['error']}" if dataset["error"] else state
        yield "dataset", f"{name} = {address} ({state})"
    yield "daemon", f"pid {report['pid']}, since {_when(report['started'])}"
    yield "log", report["log"]
    held = f"{spell_size(memory['cached'])} cached of {spell_size(memory['budget'])}"
    yield "memory", f"{held}; the process has {spell_size(memory['resident'])}"
    yield "spill", f"{spell_size(spill['used'])} of {spell_size(spill['size'])}"
    yield "cache", _hits(report["cache"]["hits"], report["cache"]["misses"])
    if "disk_cache_size" in traffic:
        counts = {name.removeprefix("disk_cache_"): count for name, count in traffic.items()}
        read = f"{spell_size(traffic['disk_cache_bytes_read'])} read, {counts['failures']} failures"
        yield "disk cache", f"{_hits(counts['hits'], counts['misses'])}, {read}"
    yield "fetched", f"{spell_size(traffic['bytes_read'])} in {traffic['requests']} requests"
    ratio = traffic["fetched_per_served"]
    cost = "" if ratio is None else f" ({ratio:.2f} bytes fetched for each byte served)"
    yield "served", spell_size(traffic["bytes_served"]) + cost
    if report["writable"]:
        yield "written", spell_size(traffic["bytes_written"])
        yield from _commit_rows(report["commits"])
    for request in report["waiting"][:_REQUESTS_SHOWN]:
        yield "waiting", f"{request['request']} {request['path']}, for {request['seconds']:.1f} s"
    for denial in report["denied"][-_DENIALS_SHOWN:]:
        yield "denied", f"{_when(denial['time'])} {denial['message']}"
    for error in report["errors"]:
        yield "error", f"{_when(error['time'])} {error['message']}"
    if not report["errors"]:
        yield "errors", "none"


def _hits(hits: int, misses: int) -> str:
    rate = f" ({hits / (hits + misses):.1%} hits)" if hits or misses else ""
    return f"{hits} hits, {misses} misses{rate}"


def _commit_rows(commits: dict[str, Any]) -> Iterator[tuple[str, str]]:
    troubled = ", ".join(f"{len(commits[kind])} {kind}" for kind in ("pending", "refused"))
    yield "commits", f"{commits['committed']} done, {commits['active']} active, {troubled}"
    for kind in ("pending", "refused"):
        for commit in commits[kind]:
            known = [f"{id} {commit[id]}" for id in ("pid", "uid") if commit.get(id) is not None]
            who = ", ".join(filter(None, [commit.get("program"), *known])) or "unknown writer"
            kept = f"; set aside at {commit['set_aside']}" if commit.get("set_aside") else ""
            what = f"{commit.get('path')} ({who}): {commit['reason']}{kept}"
            yield kind, f"{_when(commit['time'])} {what}"


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
