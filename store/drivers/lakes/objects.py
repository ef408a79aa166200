"""From the addresses in a log to objects of the source. None leads out of it."""

import re

from fsmount.store.catalog import Catalog
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Stat
from fsmount.store.location import is_plain_name, public_url

_SPELLINGS = {
    r"^file:(//(localhost)?(?=/)|//)?": "",
    r"^s3[an]://": "s3://",
    r"^gcs://": "gs://",
    r"^(?:abfss?|wasbs?|azure|az)://([^/@]*)(@[^/]*)?": r"az://\1",
    r"(?<![:/])//+": "/",
    r"^(\./)+|/$": "",
}


def plain_address(address: str) -> str:
    """Writers spell one place in several ways."""
    for spelling, plain in _SPELLINGS.items():
        address = re.sub(spelling, plain, address)
    return address


def relative_to(folder: str, address: str) -> str | None:
    """Both are plain. None unless `address` is strictly below `folder`."""
    rest = address.removeprefix(f"{folder}/")
    return rest if rest != address and is_downwards(rest) else None


def is_downwards(path: str) -> bool:
    return all(map(is_plain_name, path.split("/")))


def key_at(store: KeyValueStore, address: str) -> str:
    if (key := relative_to(plain_address(store.url), plain_address(address))) is None:
        raise ValueError(
            f"it refers to {public_url(address)}, which is outside the source; "
            "open a folder that holds both"
        )
    return key


def stat_of(catalog: Catalog, key: str) -> Stat:
    """Of an object that a log names. On a server, one listing answers for a thousand."""
    store, (folder, _, name) = catalog.store, key.rpartition("/")
    listing = catalog.list(folder) if store.is_remote else None
    if stat := (listing.files.get(name) if listing else None) or store.stat(key):
        return stat
    raise CorruptDataError(
        f"{store.describe(key)} is missing, though the table's log names it; "
        "a vacuum removes the files of earlier versions"
    )
