"""The dashboard's pages. They hold no state: everything that a page shows is chosen by its address."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import jinja2
from flask import Flask, Response, abort, request, url_for
from werkzeug.exceptions import HTTPException

from fencekernel.investigate.dashboard.access import (
    COOKIE,
    HEADERS,
    IS_ADMITTED,
    WANTS_COOKIE,
    AccessCheck,
    Secrets,
)
from fencekernel.investigate.dashboard.queries import MAX_PAGES, PAGE_SIZE, moment_in
from fencekernel.investigate.store import SessionRow
from fencekernel.model.errors import FencekernelError, InputError, reason_for
from fencekernel.model.event import EventKind, Outcome
from fencekernel.model.finding import SEVERITIES
from fencekernel.report import wording
from fencekernel.report.html import PAGE_FOLDER, call_key, templates
from fencekernel.text.display import plural, printable, shorten
from fencekernel.text.masking import mask

_FOLDER = Path(__file__).with_name("page")
_SEARCH_FIELDS = (
    "path",
    "address",
    "program",
    "command",
    "user",
    "session",
    "call",
    "kind",
    "outcome",
    "since",
    "until",
)
_LIST_FIELDS = ("severity", "user", "agent", "since", "until", "order")
# Calls one of `StoreQueries`' methods by its name.
Ask = Callable[..., Any]


def _safe(text: object, limit: int = 200) -> str:
    return printable(shorten(mask(str(text)), limit))


def _form(fields: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name in fields if (value := request.args.get(name, "").strip())}


def _page_number() -> int:
    return min(max(request.args.get("page", 1, type=int), 1), MAX_PAGES)


def _selected(rows: list[SessionRow], form: dict[str, str]) -> list[SessionRow]:
    since, until = moment_in(form, "since"), moment_in(form, "until")
    least = SEVERITIES.index(form["severity"]) if form.get("severity") in SEVERITIES else -1
    rows = [
        row
        for row in rows
        if row.rank >= least and row.last >= (since or 0) and (until is None or row.first <= until)
        if form.get("user") in (None, _safe(row.user)) and form.get("agent") in (None, _safe(row.agent))
    ]
    if form.get("order") == "time":
        return rows
    return sorted(rows, key=lambda row: (row.state != "altered", -row.rank))


class Pages:
    """Builds the Flask application. Every file is read here, since the server may then lose the right to."""

    def __init__(self, ask: Ask, known: Secrets, folder: str) -> None:
        self._ask, self._secrets = ask, known
        own = jinja2.DictLoader({path.name: path.read_text("utf-8") for path in _FOLDER.glob("*.html")})
        environment = templates(own)
        environment.globals |= {
            "url_for": url_for,
            "folder": folder,
            "severities": SEVERITIES,
            "plural": plural,
        }
        environment.filters |= {"shown": _safe, "when": wording.date_and_time}
        self._templates = {name: environment.get_template(name) for name in environment.list_templates()}
        style = "".join(
            path.read_text("utf-8") for path in (PAGE_FOLDER / "report.css", _FOLDER / "dashboard.css")
        )
        script = (_FOLDER / "dashboard.js").read_text("utf-8")
        app = self.application = Flask(__name__, static_folder=None)
        app.add_url_rule("/", "sessions", self._sessions)
        app.add_url_rule("/session/<key>", "session", self._session)
        app.add_url_rule("/search", "search", self._search)
        app.add_url_rule(
            "/version",
            "version",
            lambda: Response(ask("version", request.args.get("key", "")), mimetype="text/plain"),
        )
        app.add_url_rule("/style.css", "style", lambda: Response(style, mimetype="text/css"))
        app.add_url_rule("/script.js", "script", lambda: Response(script, mimetype="text/javascript"))
        app.before_request(self._require_token)
        app.after_request(self._add_headers)
        for kind in (HTTPException, FencekernelError, OSError):
            app.register_error_handler(kind, self._explain)
        app.wsgi_app = AccessCheck(app.wsgi_app, known)  # type: ignore[method-assign]

    def _render(self, name: str, status: int = 200, **values: object) -> Response:
        # The address that the browser shows must not keep the token.
        given = {key: value for key, value in request.args.items() if key != "token" and value}
        page = self._templates[name].render(values, given=given, address=request.script_root + request.path)
        return Response(page.encode(errors="backslashreplace"), status, mimetype="text/html")

    def _require_token(self) -> Response | None:
        if request.environ[IS_ADMITTED] or request.endpoint == "style":
            return None
        return self._render("token.html", 401, is_wrong="token" in request.args)

    def _add_headers(self, response: Response) -> Response:
        response.headers.update(HEADERS)
        if request.environ[WANTS_COOKIE]:
            secrets = self._secrets
            response.set_cookie(
                COOKIE, secrets.token, path=f"{secrets.prefix}/", httponly=True, samesite="Lax"
            )
        return response

    def _explain(self, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return self._render("error.html", error.code or 500, message=error.name, hint=error.description)
        message = reason_for(error) if isinstance(error, OSError) else str(error)
        return self._render("error.html", 500, message=message, hint=getattr(error, "hint", ""))

    def _sessions(self) -> Response:
        version, (rows, warnings) = self._ask("version", ""), self._ask("sessions")
        form, page, problem = _form(_LIST_FIELDS), _page_number(), None
        try:
            chosen = _selected(rows, form)
        except InputError as error:
            chosen, problem = [], error
        return self._render(
            "sessions.html",
            400 if problem else 200,
            rows=chosen[(page - 1) * PAGE_SIZE : page * PAGE_SIZE],
            count=len(chosen),
            total=len(rows),
            users=sorted({_safe(row.user) for row in rows}),
            agents=sorted({_safe(row.agent) for row in rows}),
            has_more=len(chosen) > page * PAGE_SIZE,
            form=form,
            page=page,
            problem=problem,
            warnings=warnings,
            version=version,
        )

    def _session(self, key: str) -> Response:
        version, page = self._ask("version", key), self._ask("session", key)
        if page is None:
            abort(
                404, "There is no such session. It may have been removed for its age, or be another user's."
            )
        return self._render("session.html", version=version, **page._asdict())

    def _search(self) -> Response:
        form, page, found, problem = _form(_SEARCH_FIELDS), _page_number(), None, None
        try:
            found = self._ask("search", form, page - 1) if form else None
        except InputError as error:
            problem = error
        choices = {"kind": get_args(EventKind), "outcome": get_args(Outcome)}
        values = {"form": form, "page": page, "found": found, "problem": problem, "choices": choices}
        return self._render("search.html", 400 if problem else 200, call_key=call_key, **values)
