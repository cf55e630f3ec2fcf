"""Reading and writing the files that users name."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path

from .errors import LowtideError
from .sizes import MIB


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Like a shell, and unlike `Path.expanduser`, this leaves the `~name` of an unknown user as it is."""
    return Path(os.path.expanduser(path))


def read_text(path: str | os.PathLike[str], max_bytes: int, kind: str) -> str:
    """The text of a JSON file. `kind` says what the file should be, for error messages."""
    try:
        with expand_path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
            content = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise LowtideError(f"Cannot read the {kind} {path}: {error.strerror}.") from error
    if max(size, len(content)) > max_bytes:
        raise LowtideError(f"{path} is larger than {max_bytes // MIB} MiB, the limit for a {kind} file.")
    return content.decode(json.detect_encoding(content))


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file atomically, so that several ranks may write it at once and no reader sees a partial file."""
    target = expand_path(path)
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout
            target.write_text(text, "utf-8")
            return
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            temporary.write_text(text, "utf-8")
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise LowtideError(f"Cannot write {path}: {error.strerror}.") from error
