"""Taking in reports. This is the busy route, so it reads its own request."""

import contextlib
import re
import zlib
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from stallwatch_agent.wire.report import JOB_ID_PATTERN, VERSION, Reply, Report
from stallwatch_server.api.common import identify, problems, service_of
from stallwatch_server.errors import Refusal

router = APIRouter(tags=["reports"])

_decode = msgspec.json.Decoder(Report).decode
_is_job_id = re.compile(JOB_ID_PATTERN).fullmatch


class _Versioned(msgspec.Struct):
    version: int


def wire_schemas() -> dict[str, Any]:
    _, schemas = msgspec.json.schema_components([Report, Reply], "#/components/schemas/wire.{name}")
    return {f"wire.{name}": schema for name, schema in schemas.items()}


def _json_of(name: str) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/wire.{name}"}}}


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


@router.post(
    "/api/v1/jobs/{job_id}/reports",
    responses={200: {"content": _json_of("Reply")}, **problems(415)},
    openapi_extra={
        "security": [{"HTTPBearer": []}],
        "parameters": [
            {
                "name": "job_id",
                "in": "path",
                "required": True,
                "schema": {"type": "string", "pattern": JOB_ID_PATTERN},
            }
        ],
        "requestBody": {"required": True, "content": _json_of("Report")},
    },
)
async def report(request: Request) -> Response:
    """All that one node knows of a job. The first report makes the job."""
    monitor = (await service_of(request)).monitor
    job_id = request.path_params["job_id"]
    try:
        caller = await identify(request)
        caller.need("report")
        if caller.job not in (None, job_id):
            raise Refusal(403, "this token is for another job")
        if not _is_job_id(job_id):
            raise Refusal(422, "a job id is 1 to 128 letters, digits, dots, dashes or underscores")
        encoding = request.headers.get("content-encoding", "").lower()
        body = _unpack(await request.body(), encoding, monitor.settings.limits.report_bytes)
        reply = await monitor.receive(job_id, caller.owner, _parse(body), len(body))
    except Refusal as refusal:
        reasons = {401: "denied", 403: "denied", 413: "too_large", 429: "limited"}
        monitor.counts[reasons.get(refusal.status, "malformed")] += 1
        raise
    return Response(msgspec.json.encode(reply), media_type="application/json")
