"""Reads a report off the wire, and says in OpenAPI what one looks like."""

import contextlib
import zlib
from typing import Any

import msgspec

from stallwatch_agent.wire.ledger import Ledger
from stallwatch_agent.wire.report import JOB_ID_PATTERN, VERSION, Reply, Report
from stallwatch_server.config.errors import Refusal

_decode = msgspec.json.Decoder(Report).decode


class _Versioned(msgspec.Struct):
    version: int


def read_report(body: bytes, encoding: str, limit: int) -> tuple[Report, int]:
    """Decode a report, and give its unpacked size too. Raises ``Refusal``."""
    plain = _unpack(body, encoding, limit)
    return _parse(plain), len(plain)


def _unpack(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding != "gzip":
        raise Refusal(415, "a report is sent plain, or with Content-Encoding: gzip")
    inflater = zlib.decompressobj(wbits=31)
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(400, f"the body is not gzip: {error}") from None
    if len(plain) > limit:
        raise Refusal(413, f"a report may unpack to {limit} bytes (limits.report_bytes)")
    if not inflater.eof:
        raise Refusal(400, "the gzip body is cut short")
    return plain


def _check_version(version: int) -> None:
    if version != VERSION:
        older = "the server" if version > VERSION else "stallwatch on the job's nodes"
        raise Refusal(
            422, f"this server reads reports of version {VERSION}, not {version}: upgrade {older}"
        )


def _parse(body: bytes) -> Report:
    try:
        report = _decode(body)
    except msgspec.ValidationError as error:
        with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            _check_version(msgspec.json.decode(body, type=_Versioned).version)
        raise Refusal(422, f"the report is not valid: {str(error)[:500]}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refusal(400, f"the report is not JSON: {error}") from None
    except RecursionError:
        raise Refusal(422, "the report is nested too deeply") from None
    _check_version(report.version)
    return report


def _json_of(name: str) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}


def describe_in(openapi: dict[str, Any]) -> None:
    _, schemas = msgspec.json.schema_components(
        [Report, Reply, Ledger], ref_template="#/components/schemas/wire.{name}"
    )
    schemas["Report"]["properties"]["ledgers"]["items"] = {
        "$ref": "#/components/schemas/wire.Ledger"
    }
    openapi["components"]["schemas"] |= {f"wire.{name}": one for name, one in schemas.items()}
    refusals = {
        str(status): {"description": "Refused; nothing changed.", "content": _json_of("Problem")}
        for status in (400, 401, 403, 413, 415, 422, 429, 503)
    }
    job_id = {"type": "string", "pattern": JOB_ID_PATTERN}
    openapi["paths"]["/api/v1/jobs/{job_id}/reports"] = {
        "post": {
            "operationId": "report",
            "tags": ["reports"],
            "summary": "Report",
            "description": "All that one node knows of a job. The first report makes the job.",
            "security": [{"HTTPBearer": []}],
            "parameters": [{"name": "job_id", "in": "path", "required": True, "schema": job_id}],
            "requestBody": {"required": True, "content": _json_of("wire.Report")},
            "responses": {"200": {"description": "Taken.", "content": _json_of("wire.Reply")}}
            | refusals,
        }
    }
