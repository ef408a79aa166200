"""Azure Blob Storage."""

import functools
import os
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import obstore.store

from fsmount.store.errors import StoreError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.cloud.objects import ObjectStore, public_settings
from fsmount.store.kv.values import Stat
from fsmount.store.location import join, public_url

_RACES_WITH_A_RESIZE = 8


class AzureStore(ObjectStore):
    """`az://CONTAINER/PATH`, or `abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH`.

    A query is a shared access signature.
    """

    def __init__(self, url: str, options: StoreOptions) -> None:
        location, _, signature = url.partition("://")[2].partition("?")
        authority, _, prefix = location.partition("/")
        container, _, host = authority.partition("@")
        if not container or ":" in container or (host and ".core." not in host):
            raise StoreError(f"{public_url(url)}: expected az://CONTAINER/PATH")
        endpoint = _endpoint(options, host)
        access: dict[str, Any] = {"endpoint": endpoint, "account_name": _account_at(endpoint)}
        if options.anon:
            access["skip_signature"] = True
        elif signature:
            access["sas_key"] = signature
        connect = functools.partial(obstore.store.AzureStore, container, **access)
        super().__init__(join(f"az://{container}", prefix), prefix, connect, options)
        self.settings = public_settings(endpoint=endpoint, anon=options.anon)

    def _get(self, key: str, part: slice | None) -> Any:
        if part is None or part.start >= 0:
            return super()._get(key, part)
        # Azure cannot give "the last n bytes", so we need the size first.
        size = obstore.head(self._client, self._path(key))["size"]
        self._count_request()
        for _ in range(_RACES_WITH_A_RESIZE):
            span = slice(size + part.start, size) if size > -part.start else None
            response = super()._get(key, span)
            if response.meta["size"] == size:
                return response
            size = response.meta["size"]
        raise StoreError(f"{self.describe(key)} keeps changing while it is being read")

    def _stat_of(self, meta: Any) -> Stat:
        """A listing gives ETags without their quotes."""
        stat = super()._stat_of(meta)
        return replace(stat, version=stat.version and '"{}"'.format(stat.version.strip('"')))


def _endpoint(options: StoreOptions, host: str) -> str:
    if options.endpoint:
        return options.endpoint.rstrip("/")
    if host:
        return f"https://{host.replace('.dfs.', '.blob.')}"
    if endpoint := os.environ.get("AZURE_STORAGE_ENDPOINT"):
        return endpoint.rstrip("/")
    if account := os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"):
        return f"https://{account}.blob.core.windows.net"
    raise StoreError(
        "which Azure account? Set AZURE_STORAGE_ACCOUNT_NAME, "
        "or add -o endpoint=https://ACCOUNT.blob.core.windows.net"
    )


def _account_at(endpoint: str) -> str:
    """An emulator has it in the path, and Azure in the host name. A custom domain hides it."""
    parts = urlsplit(endpoint)
    account, _, domain = (parts.hostname or "").partition(".")
    if ".core." not in domain:
        account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", account)
    return parts.path.strip("/") or account
