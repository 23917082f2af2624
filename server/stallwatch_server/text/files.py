"""Reads the small files that users save with an editor of their choice."""

from pathlib import Path


def read_text(path: Path, limit: int = 2**20) -> str:
    """Read UTF-8, without byte order mark or carriage returns. A ``ValueError`` says why not."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text: save it as UTF-8") from None
    if len(text) > limit:
        raise ValueError(f"{path} is larger than {limit // 2**20} MiB")
    return text


def read_secret(path: Path) -> str:
    secret = read_text(path).strip()
    if not secret:
        raise ValueError(f"{path} is empty")
    if "\n" in secret:
        raise ValueError(f"{path} has several lines: it should hold the secret alone")
    return secret
