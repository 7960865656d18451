"""A stand-in for gcsfs on a zonal (Rapid) bucket, kept in a local folder, after the docstrings of gcsfs 2026.12.

An overwrite replaces an object as soon as the first byte is written, and `discard` does nothing. There is no copy on
the server. `mv_file` renames an object in one step.
"""

import os
from pathlib import Path

import fsspec


class ZonalFile:
    def __init__(self, store, file, finalize_on_close):
        self._store, self._file, self._finalizes = store, file, finalize_on_close
        self._stream = None
        self.closed = False

    def write(self, data):
        if self._stream is None:
            self._store.before_change()
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._stream = self._file.open("wb", buffering=0)
            self._store.before_change()
        return self._stream.write(data)

    def discard(self):
        pass

    def close(self):
        if not self.closed:
            self.write(b"")
            self._stream.close()
            self.closed = True
            assert self._finalizes, "the object would stay open for appending"

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if kind is None:
            self.close()
        elif self._stream is not None:
            self._stream.close()


class ZonalStore(fsspec.AbstractFileSystem):
    protocol = ("gs", "gcs")
    root = None

    def before_change(self):
        pass

    def info(self, path, **options):
        file = self.root / path
        if not file.exists():
            raise FileNotFoundError(path)
        if file.is_dir():
            return {"name": path, "type": "directory", "size": 0}
        status = file.stat()
        return {"name": path, "type": "file", "size": status.st_size, "generation": str(status.st_mtime_ns)}

    def ls(self, path, detail=True, **options):
        found = [self.info(f"{path}/{name}") for name in os.listdir(self.root / path)]
        return found if detail else [each["name"] for each in found]

    def open(self, path, mode="rb", finalize_on_close=False, **options):
        return ZonalFile(self, self.root / path, finalize_on_close) if mode == "wb" else (self.root / path).open(mode)

    def cat_file(self, path, start=None, end=None, **options):
        return (self.root / path).read_bytes()[start:end]

    def mv_file(self, old, new):
        self.before_change()
        (self.root / old).replace(self.root / new)

    def cp_file(self, old, new, **options):
        raise NotImplementedError("Server-side copy involving Zonal buckets is not supported.")

    def rm_file(self, path):
        self.before_change()
        if (self.root / path).is_dir():
            raise FileNotFoundError(path)
        (self.root / path).unlink()


def install(root: Path):
    """Make `gs://` lead into this folder. Call it in a forked process."""
    ZonalStore.root = root
    fsspec.register_implementation("gs", ZonalStore, clobber=True)
