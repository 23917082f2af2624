"""Settings from a TOML file, variables and flags, each overriding the one before."""

import difflib
import logging
import os
import re
import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from stallwatch_server.config.errors import SetupError
from stallwatch_server.config.settings import Limits, ReceiverSettings, Section, Settings, UserToken
from stallwatch_server.text.files import read_secret, read_text
from stallwatch_server.text.words import printable

Values = dict[str, Any]

_log = logging.getLogger(__name__)
_PREFIX = "STALLWATCH_"
_FILE_ONLY = ("receivers", "tokens", "limits")
_PATHS = ("data_dir", "tls_cert", "tls_key", "munge_socket", "ca_file")
_RECEIVERS: dict[str, type[Section]] = {
    model.model_fields["type"].default: model for model in typing.get_args(ReceiverSettings)
}


def load_settings(config: Path | None, environ: Mapping[str, str], flags: Values) -> Settings:
    """``flags`` has ``None`` for those not given. Raises ``SetupError``, never quoting a secret."""
    keys = [key for key in valid_keys(Settings) if key not in _FILE_ONLY]
    variables = {key: environ.get(_PREFIX + key.upper()) or None for key in keys}
    _warn_of_typos(environ, keys)
    sources = [(variables, _PREFIX), (flags, "--")]
    values: Values = {}
    origins: dict[str, str] = {}
    if config:
        values = _read_file(config)
    for source, prefix in sources:
        given = {key: value for key, value in source.items() if value is not None}
        names = {key: _spell(prefix, key) for key in keys}
        values |= _resolve(given, Settings, Path(), names)
        origins |= {key.removesuffix("_file"): names[key] for key in given}
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        reasons = (_explain(details, origins, config) for details in error.errors())
        raise SetupError("\n  ".join(map(printable, reasons))) from None


def valid_keys(model: type[Section]) -> list[str]:
    return [*model.model_fields, *(f"{key}_file" for key in _secrets(model))]


def _warn_of_typos(environ: Mapping[str, str], keys: list[str]) -> None:
    """Only a warning, since the other commands have variables of the same prefix."""
    for name in environ:
        key = name.removeprefix(_PREFIX).lower()
        if name.startswith(_PREFIX) and key not in keys:
            for close in difflib.get_close_matches(key, keys, n=1, cutoff=0.85):
                meant = _spell(_PREFIX, close)
                _log.warning("%s is no setting, and is ignored. Did you mean %s?", name, meant)


def _spell(prefix: str, key: str) -> str:
    return prefix + (key.upper() if prefix == _PREFIX else key.replace("_", "-"))


def _secrets(model: type[Section]) -> list[str]:
    def is_secret(annotation: object) -> bool:
        return annotation is SecretStr or any(map(is_secret, typing.get_args(annotation)))

    fields = model.model_fields.items()
    return [key for key, field in fields if key not in _FILE_ONLY and is_secret(field.annotation)]


def _read_file(config: Path) -> Values:
    try:
        values: Values = tomllib.loads(read_text(config))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{config} is not valid TOML: {printable(str(error))}") from None
    except ValueError as error:
        raise SetupError(str(error)) from None

    def resolve(section: object, model: type[Section], where: str) -> Any:
        if not isinstance(section, dict):
            return section
        valid = valid_keys(model)
        for key in section.keys() - set(valid):
            hint = _nearest(key, valid)
            if model is not Settings and key in valid_keys(Settings):
                hint = "It belongs above the first [table]."
            raise SetupError(printable(f"{config}: there is no setting {where}{key}. {hint}"))
        names = {key: f"{config}: {where}{key}" for key in valid}
        return _resolve(section, model, config.parent, names)

    values = dict(resolve(values, Settings, ""))
    resolve(values.get("limits"), Limits, "limits.")
    if isinstance(tokens := values.get("tokens"), list):
        values["tokens"] = [resolve(t, UserToken, f"tokens.{n}.") for n, t in enumerate(tokens)]
    if isinstance(receivers := values.get("receivers"), dict):
        for name, receiver in receivers.items():
            kind = str(receiver.get("type", "")) if isinstance(receiver, dict) else ""
            if kind not in _RECEIVERS:
                reason = (
                    f"receivers.{name}.type is missing or unknown. {_nearest(kind, _RECEIVERS)}"
                )
                raise SetupError(printable(f"{config}: {reason}"))
            receivers[name] = resolve(receiver, _RECEIVERS[kind], f"receivers.{name}.")
    return values


def _resolve(given: Values, model: type[Section], folder: Path, names: dict[str, str]) -> Values:
    """Read the secrets that are in files, and take paths as relative to ``folder``."""
    values = dict(given)
    for key in _secrets(model):
        twin = f"{key}_file"
        if twin not in values:
            continue
        if key in values:
            raise SetupError(f"{names[twin]} and {key} are both set: keep one")
        try:
            values[key] = read_secret(folder / os.path.expanduser(str(values.pop(twin))))
        except ValueError as error:
            raise SetupError(printable(f"{names[twin]}: {error}")) from None
    for key in _PATHS:
        if isinstance(values.get(key), str):
            values[key] = folder / os.path.expanduser(values[key])
    return values


def _nearest(typed: str, valid: Iterable[str]) -> str:
    choices = list(valid)
    spelled = typed.lower().replace("-", "_")
    if close := difflib.get_close_matches(spelled, choices, n=1, cutoff=0.5):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(choices)}."


def _explain(error: ErrorDetails, origins: dict[str, str], config: Path | None) -> str:
    path = [str(part) for part in error["loc"]]
    if path[:1] == ["receivers"]:
        del path[2:3]  # The receiver's type, which is no part of the key.
    reason = re.sub(r"^(Value error,|Input) ", "", error["msg"])
    if error["type"] == "missing":
        reason = "is missing"
    elif error["type"] == "literal_error":
        choices = re.findall(r"'([a-z_]+)'", error["msg"])
        reason = f"cannot be {error['input']!r}. {_nearest(str(error['input']), choices)}"
    if not path:
        return reason
    return f"{origins.get(path[0]) or f'{config}: ' + '.'.join(path)}: {reason}"
