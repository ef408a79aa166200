"""Finding an S3 bucket and the credentials for it.

botocore does the looking, because obstore reads neither `~/.aws` nor
`AWS_EC2_METADATA_DISABLED`.
"""

import functools
import http.client
import os
import urllib.error
import urllib.request
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import botocore.exceptions
import botocore.session
import obstore.store

from fsmount.store.errors import AccessDeniedError, StoreError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.cloud import objects
from fsmount.store.kv.cloud.failures import BareRedirectError
from fsmount.store.kv.cloud.objects import ObjectStore
from fsmount.store.location import redact

T = TypeVar("T")

_CREDENTIAL_REFRESH = timedelta(minutes=10)


def _in_its_region(request: Callable[..., T]) -> Callable[..., T]:
    """`settings` keeps the region that was given, because the disk cache is filed under it."""

    def redirected(store: "S3Store", *arguments: Any) -> T:
        try:
            return request(store, *arguments)
        except BareRedirectError:
            store.access["region"] = store._ask_region()
            store._use(store._connector())
            return request(store, *arguments)

    return redirected


class S3Store(ObjectStore):
    def __init__(self, url: str, options: StoreOptions) -> None:
        self.bucket, self.prefix = objects.split_bucket(url)
        try:
            self.access = _access(options)
            """obstore's settings for the bucket, credentials included."""
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
            raise AccessDeniedError(f"{url}: {redact(str(error))}") from None
        super().__init__(url, self.prefix, self._connector(), options)
        self.settings = objects.public_settings(
            endpoint=self.access.get("endpoint"),
            region=self.access["region"],
            profile=options.profile,
            anon=options.anon,
        )

    _read, _stat = _in_its_region(ObjectStore._read), _in_its_region(ObjectStore._stat)
    _list, _write = _in_its_region(ObjectStore._list), _in_its_region(ObjectStore._write)

    def _ask_region(self) -> str:
        """S3 tells anyone, even in a refusal. obstore hides the header."""
        endpoint = self.access.get("endpoint", f"https://s3.{self.access['region']}.amazonaws.com")
        request = urllib.request.Request(f"{endpoint}/{self.bucket}", method="HEAD")
        try:
            with urllib.request.urlopen(request, timeout=self._options.timeout / 3) as answer:
                region = answer.headers["x-amz-bucket-region"]
        except urllib.error.HTTPError as refusal:
            region = refusal.headers["x-amz-bucket-region"]
        except (OSError, http.client.HTTPException):
            region = None
        if not region:
            raise StoreError(f"{self.url} is not in {self.access['region']}; add -o region=NAME")
        return str(region)

    def _connector(self) -> Callable[..., Any]:
        return functools.partial(obstore.store.S3Store, self.bucket, **self.access)


def _access(options: StoreOptions) -> dict[str, Any]:
    session = botocore.session.Session(profile=options.profile)
    region = options.region or os.environ.get("AWS_REGION") or session.get_config_variable("region")
    settings: dict[str, Any] = {"region": region or "us-east-1"}
    if endpoint := (
        options.endpoint
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
        or session.get_scoped_config().get("endpoint_url")
    ):
        settings["endpoint"] = endpoint.rstrip("/")
    if options.anon:
        return {**settings, "skip_signature": True}
    credentials = session.get_credentials()
    if credentials is None:
        raise AccessDeniedError("no AWS credentials found; for a public bucket add -o anon")

    def current_credentials() -> dict[str, Any]:
        frozen = credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _CREDENTIAL_REFRESH,
        }

    return {**settings, "credential_provider": current_credentials}
