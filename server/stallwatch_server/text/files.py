"""Small files that users save with an editor of their choice."""

import codecs
from pathlib import Path


def read_text(path: Path, limit: int = 2**20) -> str:
    """Text without byte order mark or carriage returns. A ``ValueError`` says what is wrong."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > limit:
        raise ValueError(f"{path} is larger than {limit // 2**20} MiB")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text: save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_secret(path: Path) -> str:
    secret = read_text(path).strip()
    if not secret:
        raise ValueError(f"{path} is empty")
    if "\n" in secret:
        raise ValueError(f"{path} has several lines: it should hold the secret alone")
    return secret
