"""From a remote's URL to its bucket."""

from urllib.parse import unquote, urlsplit

from ckptscope.errors import NotInstalled, UsageError
from ckptscope.store.remote import credentials
from ckptscope.store.remote.bucket import Bucket
from ckptscope.store.remote.in_folder import FolderBucket


def check(url: str) -> None:
    """Raise `UsageError` unless it names a remote. It is not repeated: it may hold a secret."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(
            "A remote's URL has no user, query or fragment. Credentials go in the environment."
        )
    is_folder = url.startswith("file:///") and "\0" not in unquote(url)
    if not is_folder and not (parts.scheme in credentials.SCHEMES and parts.netloc):
        raise UsageError(
            "That is not the URL of a remote. Write s3://BUCKET/FOLDER, gs://BUCKET/FOLDER, "
            "az://CONTAINER/FOLDER or file:///FOLDER."
        )


def open_bucket(url: str) -> Bucket:
    check(url)
    if (parts := urlsplit(url)).scheme == "file":
        return FolderBucket(unquote(parts.path))
    credentials.check(parts.scheme)
    try:
        from ckptscope.store.remote.in_cloud import CloudBucket
    except ModuleNotFoundError:
        raise NotInstalled(
            f"{parts.scheme}:// needs obstore. Run: pip install 'ckptscope[remote]'",
        ) from None
    return CloudBucket(url)
