"""S3, Google Cloud Storage or Azure as a bucket, through obstore."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Literal

import obstore
from obstore import exceptions
from obstore.store import from_url

from ckptscope.checkpoint.errors import NotAllowed
from ckptscope.store.remote.bucket import RemoteFailed
from ckptscope.text import printable

_RETRIES = 5  # after waits that grow to about 3 s in all
_PATIENCE = timedelta(seconds=120)  # for one object of up to 16 MiB, beside 31 others
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*")  # which may hold a signature


def _words(error: Exception) -> str:
    said = str(error).partition("\n\nDebug source")[0]
    code = re.search(r"<Code>(\w+)</Code>", said)
    said = _QUERY.sub(r"\1", " ".join(said.partition("<")[0].split())).rstrip(":. ")
    return printable(f"{said} ({code[1]})" if code else said)


class CloudBucket:
    def __init__(self, url: str) -> None:
        self._url = printable(url)
        is_plain = any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINTS)
        with self._translated():
            self._store = from_url(
                url,
                client_options={"timeout": _PATIENCE, "allow_http": is_plain},
                retry_config={"max_retries": _RETRIES},
            )

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except exceptions.AlreadyExistsError:
            raise FileExistsError from None
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            raise NotAllowed(
                f"{self._url} refused us: {_words(error)}. Check the credentials and their rights.",
            ) from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise RemoteFailed(f"{self._url} failed: {_words(error)}.") from None

    def names(self, folder: str) -> list[str]:
        with self._translated():
            found = obstore.list(self._store, folder).collect()
        return sorted(each["path"].removeprefix(f"{folder}/") for each in found)

    def size(self, key: str) -> int | None:
        with self._translated(), suppress(FileNotFoundError):
            return obstore.head(self._store, key)["size"]
        return None

    def get(self, key: str, most: int) -> memoryview | None:
        with self._translated(), suppress(FileNotFoundError):
            reply = obstore.get(self._store, key)
            return memoryview(reply.bytes() if reply.meta["size"] <= most else b"")
        return None

    def put(self, key: str, content: memoryview, replace: bool) -> None:
        with self._translated():
            mode: Literal["overwrite", "create"] = "overwrite" if replace else "create"
            obstore.put(self._store, key, content, mode=mode, use_multipart=False)
