"""Aborts unfinished uploads to S3, which would keep their parts for ever, and charge for them.

GCS and Azure drop them in a week.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning_lockstep.checkpoint.storage.location import Location


def abort_uploads(target: Location, token: str, is_being_saved: Callable[[], bool]) -> None:
    """Abort those of one save. A single file's has no token, so it stays while its path `is_being_saved`."""
    if not hasattr(target.fs, "call_s3"):
        return
    bucket, _, key = target.path.partition("/")
    with contextlib.suppress(PermissionError):  # these two calls take permissions of their own
        for upload in list(_unfinished(target, bucket, key)):
            own = upload["Key"]
            if own.startswith(f"{key}/{token}") or (own == key and not is_being_saved()):
                target.fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=own, UploadId=upload["UploadId"])


def _unfinished(target: Location, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    """S3 lists at most 1,000 uploads at a time."""
    after: dict[str, str] = {}
    while True:
        page = target.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **after)
        yield from page.get("Uploads", ())
        if not page.get("IsTruncated"):
            return
        after = {"KeyMarker": page["NextKeyMarker"]}
        if page.get("NextUploadIdMarker"):  # a directory bucket has none
            after["UploadIdMarker"] = page["NextUploadIdMarker"]
