"""Serves a run's media, saved files and tables, so that a page holds only links to them."""

import hmac
import io
import secrets
import tempfile
from collections.abc import Callable
from pathlib import PurePosixPath
from urllib.parse import quote, urlencode

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route

from tracker.dashboard import live
from tracker.logs.folder import is_run_id
from tracker.store.logged_tables import TableQuery, write_table
from tracker.store.saved_files import media_path, saved_files

# Only a page of this server knows it. A foreign one, whose name resolves to this host, does not.
_TOKEN = secrets.token_urlsafe(12)
_TYPES = {
    "png": "image/png",
    "jpg": "image/jpeg",
    "gif": "image/gif",
    "wav": "audio/wav",
    "mp3": "audio/mpeg",
    "flac": "audio/flac",
    "ogg": "application/ogg",
    "mp4": "video/mp4",
    "webm": "video/webm",
}
_BYTES = "application/octet-stream"
# Whatever a file holds, no browser runs it.
_INERT = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}


def media_link(run_id: str, file: object) -> str | None:
    """None if the file is missing."""
    found = media_path(live.feed().store.data.run(run_id).path, file)
    return _link(run_id, f"media/{found.name}") if found else None


def file_link(run_id: str, name: str) -> str:
    return _link(run_id, f"file?{urlencode({'name': name})}")


def table_link(query: TableQuery) -> str:
    return _link(query.run_id, f"table?{urlencode({'query': msgspec.json.encode(query)})}")


def _link(run_id: str, rest: str) -> str:
    return f"./download/{_TOKEN}/{quote(run_id, safe='')}/{rest}"


def _media(request: Request, run_id: str) -> Response:
    folder = live.feed().store.data.run(run_id).path
    if (path := media_path(folder, f"media/{request.path_params['name']}")) is None:
        raise HTTPException(404)
    headers = _INERT | {"Cache-Control": "private, max-age=600"}
    return FileResponse(path, media_type=_TYPES.get(path.suffix[1:], _BYTES), headers=headers)


def _file(request: Request, run_id: str) -> Response:
    for file in saved_files(live.feed().store, run_id):
        if file.name == request.query_params.get("name") and file.path:
            headers = _attachment(PurePosixPath(file.name).name)
            return StreamingResponse(file.content(), media_type=_BYTES, headers=headers)
    raise HTTPException(404)


def _table(request: Request, run_id: str) -> Response:
    try:
        query = msgspec.json.decode(request.query_params.get("query", ""), type=TableQuery)
    except msgspec.DecodeError as error:
        raise HTTPException(400, str(error)) from error
    # With a byte order mark, without which Excel misreads all but ASCII.
    text = io.TextIOWrapper(tempfile.TemporaryFile(), "utf-8-sig", newline="")  # noqa: SIM115
    write_table(live.feed().store, query, text)
    file = text.detach()
    file.seek(0)
    step = "" if query.step is None else f"-step-{query.step}"
    headers = _attachment(f"{run_id}-{query.key[:100].replace('/', '-')}{step}.csv")
    blocks = iter(lambda: file.read(1 << 20), b"")
    return StreamingResponse(blocks, media_type="text/csv", headers=headers)


def _attachment(name: str) -> dict[str, str]:
    return _INERT | {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}


def _route(path: str, answer: Callable[[Request, str], Response]) -> Route:
    def endpoint(request: Request) -> Response:
        token, run_id = request.path_params["token"], request.path_params["run"]
        if not (hmac.compare_digest(token.encode(), _TOKEN.encode()) and is_run_id(run_id)):
            raise HTTPException(404)
        return answer(request, run_id)

    return Route(f"/download/{{token}}/{{run}}/{path}", endpoint)


ROUTES = [_route("media/{name}", _media), _route("file", _file), _route("table", _table)]
