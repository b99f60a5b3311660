"""The bodies that can be large: a run request, as JSON or as a form, and an upload of results."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import HTTPException, Request
from python_multipart.multipart import parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.types import Message

from lockstep_schemas.files import cases_of
from lockstep_schemas.limits import Limits
from lockstep_schemas.refusals import Invalid, validated
from lockstep_schemas.run import RunRequest, parse_labels, run_request
from lockstep_schemas.strict_json import parse_json
from lockstep_schemas.upload import Upload

_SPARE_FORM_FIELDS = 1000
_ENDING_BYTES = 1024


async def read_run_request(request: Request, limits: Limits) -> RunRequest:
    media_type, _ = parse_options_header(request.headers.get("content-type"))
    if media_type.lower() == b"application/json":
        body = await _within_the_limit(request, limits, bytearray()).body()
        return await run_in_threadpool(_from_json, body, limits)
    if media_type.lower() == b"multipart/form-data":
        async with read_form(request, limits) as form:
            return await run_in_threadpool(from_form, form, limits)
    raise HTTPException(
        415, "send JSON with `Content-Type: application/json`, or a form with `curl -F file=@module.hlo`"
    )


@asynccontextmanager
async def read_form(request: Request, limits: Limits) -> AsyncIterator[FormData]:
    boundary, ending = parse_options_header(request.headers.get("content-type"))[1].get(b"boundary"), bytearray()
    bounded = _within_the_limit(request, limits, ending)
    async with bounded.form(max_files=limits.cases + _SPARE_FORM_FIELDS, max_part_size=limits.module_bytes) as form:
        if boundary and b"--%s--" % boundary not in ending:  # The parser drops a last part that was cut off.
            raise HTTPException(400, "the form is cut off: it does not end with its closing boundary")
        yield form


async def read_upload(request: Request, limits: Limits) -> Upload:
    body = await _within_the_limit(request, limits, bytearray()).body()
    return await run_in_threadpool(lambda: validated(Upload, _json(body, "the body")))


def _within_the_limit(request: Request, limits: Limits, ending: bytearray) -> Request:
    """Refuses a body that says it is too large before reading any, and one that does not say as it arrives.

    `ending` is kept filled with the last of what has arrived.
    """
    limits.enforce("request_bytes", int(request.headers.get("content-length", 0)), "the request")
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(chunk := message.get("body", b""))
        ending[:] = (ending + chunk[-_ENDING_BYTES:])[-_ENDING_BYTES:]
        limits.enforce("request_bytes", received, "the request")
        return message

    return Request(request.scope, receive)


def _from_json(body: bytes, limits: Limits) -> RunRequest:
    return run_request(_json(body, "the body"), limits)


def _json(text: str | bytes, what: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise HTTPException(400, f"{what} is not JSON: {error}") from None


def from_form(form: FormData, limits: Limits) -> RunRequest:
    files: dict[str, bytes] = {}
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        if isinstance(value, UploadFile) != (key == "file"):
            raise Invalid(f"{key}: modules and case files are uploaded as `file`, as in `curl -F file=@module.hlo`")
        if isinstance(value, UploadFile):
            if (name := posixpath.normpath(value.filename or "module")) in files:
                raise Invalid(f"file: two uploads are named {name!r}")
            files[name] = value.file.read()
        elif key in ("backend", "backends"):
            fields.setdefault("backends", []).append(value)
        elif key in ("label", "labels"):
            pairs = _json(value, key) if value.startswith("{") else parse_labels([value])
            fields.setdefault("labels", {}).update(pairs)
        elif key == "cases" or key in fields:
            raise Invalid(f"{key}: a form takes `file`, `backend` and `label` many times, and its other fields once")
        elif key in ("known_failures", "partial", "reuse"):
            fields[key] = _json(value, key)
        elif key == "callback":
            fields[key] = _json(value, key) if value.startswith("{") else {"url": value}
        else:
            fields[key] = value

    def read(path: str) -> bytes:
        if path not in files:
            raise Invalid(f"{path}: is not among the uploads; send it with -F 'file=@{path};filename={path}'")
        return files[path]

    in_yaml = sum(len(data) for name, data in files.items() if name.lower().endswith((".yaml", ".yml")))
    limits.enforce("yaml_bytes", in_yaml, "the YAML of this upload, which `lockstep run` would send as JSON,")
    cases = cases_of([name for name in files if not name.endswith((".npy", ".npz"))], read, limits)
    if not cases:
        raise Invalid("file: upload at least one module or case file")
    return run_request({**fields, "cases": cases}, limits)
