"""The temporary folder in which a library is linked, or from which it is loaded."""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dlhub._base.errors import Error


@contextlib.contextmanager
def scratch_folder(task: str) -> Iterator[Path]:
    """A new folder. An OSError within becomes a refusal, which starts with `task`."""
    try:
        with tempfile.TemporaryDirectory(prefix="dlhub-") as folder:
            yield Path(folder)
    except OSError as error:
        remedy = "Free some room there, or start Python with TMPDIR set to another"
        if error.errno == errno.EFBIG:
            remedy = "Raise the limit on a file's size (ulimit -f)"
        place = f"the temporary folder {tempfile.tempdir or ''}".strip()
        raise Error(f"{task} can't write to {place}: {error.strerror}. {remedy}") from error
