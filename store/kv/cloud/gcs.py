"""Google Cloud Storage, through its XML API."""

import functools
from typing import Any

import obstore.store

from fsmount.store.errors import ConflictError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.cloud.objects import AS_STORED, ObjectStore, public_settings, split_bucket


class GcsStore(ObjectStore):
    """Versions are ETags, because obstore's listings give no generations."""

    _headers = AS_STORED
    largest_swap = 5 << 40

    def __init__(self, url: str, options: StoreOptions) -> None:
        bucket, prefix = split_bucket(url)
        access: dict[str, Any] = {}
        if options.anon:
            # For a write obstore wants a token even so, and would ask a metadata server for one.
            no_token = {"token": "anonymous", "expires_at": None}
            access.update(skip_signature=True, credential_provider=lambda: no_token)
        if options.endpoint:
            access["base_url"] = options.endpoint.rstrip("/")
        connect = functools.partial(obstore.store.GCSStore, bucket, **access)
        super().__init__(url, prefix, connect, options)
        self.settings = public_settings(endpoint=access.get("base_url"), anon=options.anon)

    def _condition(self, key: str, expect: str | None) -> Any:
        """A write can be conditional only on a generation: the one that has this ETag."""
        if expect is None:
            return "create"
        with self._translating(key), self._allowing_absence():
            found = obstore.head(self._client, self._path(key))
            self._count_request()
            if found["e_tag"] == expect:
                return {"version": found["version"]}
        raise ConflictError(f"{self.describe(key)} was changed by someone else")
