"""Lets in only requests that name this host and have the token.

A browser sends a cookie to every port of a host, and an agent may run a server on one. So the pages are under
a random path, and the cookie is sent only there.
"""

import re
import secrets
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.wrappers import Request, Response

IS_ADMITTED, WANTS_COOKIE = "fencekernel.is_admitted", "fencekernel.wants_cookie"
COOKIE = "fencekernel"
_PREFIX = re.compile(r"/[0-9a-f]{24}(?=/|$)")
_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::\d{1,5})?")
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _is_same(given: str | None, secret: str | None) -> bool:
    return bool(given and secret and secrets.compare_digest(ascii(given), ascii(secret)))


class Secrets:
    """The token, the path that the pages are under, and a token for one use."""

    def __init__(self) -> None:
        self.token, self.prefix = secrets.token_urlsafe(24), f"/{secrets.token_hex(12)}"
        # For the browser that we open. It passes through a file that the user's agents may be able to read.
        self.single_use: str | None = secrets.token_urlsafe(24)

    def accepts(self, token: str | None) -> bool:
        if _is_same(token, self.single_use):
            self.single_use = None
            return True
        return _is_same(token, self.token)


class AccessCheck:
    """WSGI middleware. It marks each request as admitted or not, and takes the random path off."""

    def __init__(self, application: WSGIApplication, known: Secrets) -> None:
        self._application, self._secrets = application, known

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # Any other name could be one that a web page has pointed at loopback. A tunnel may change the port.
        if not _HOST.fullmatch(environ.get("HTTP_HOST", "")):
            refusal = Response("Open this page as http://127.0.0.1, with its port.\n", 403, HEADERS)
            return refusal(environ, start_response)
        request, path = Request(environ), environ.get("PATH_INFO", "")
        # A link from an earlier start, or from a colleague, has another random path.
        prefix = found[0] if (found := _PREFIX.match(path)) else ""
        has_token = self._secrets.accepts((request.args.get("token") or "").strip())
        has_cookie = _is_same(request.cookies.get(COOKIE), self._secrets.token)
        environ[IS_ADMITTED], environ[WANTS_COOKIE] = has_token or has_cookie, has_token
        environ["SCRIPT_NAME"] = self._secrets.prefix if has_token or has_cookie else prefix
        environ["PATH_INFO"] = path[len(prefix) :] or "/"
        return self._application(environ, start_response)
