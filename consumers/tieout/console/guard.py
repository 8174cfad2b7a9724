"""Who may see and do what: the Host check, the login, CSRF protection, read-only mode, and the browser's own limits."""

import hmac
import re
import secrets
import time

from flask import Flask, Response, abort, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFProtect

from tieout.console.options import Options, host_of

LARGEST_FORM = 8_000_000  # An event has at most 900,000 bytes, and a browser may send each byte as three.
_SESSION_SECONDS = 12 * 3600
_OPEN = ("login", "static", "healthz")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def guard(app: Flask, name: str, options: Options) -> None:
    app.config.update(
        SECRET_KEY=secrets.token_bytes(32),
        SESSION_COOKIE_NAME=f"tieout_{name}_{options.listen[1]}",  # a cookie is shared by all of a host's ports
        SESSION_COOKIE_SAMESITE="Lax",
        SESSION_COOKIE_SECURE=options.address.startswith("https:"),
        SESSION_COOKIE_PATH=options.prefix or "/",
        MAX_CONTENT_LENGTH=LARGEST_FORM,
        MAX_FORM_MEMORY_SIZE=LARGEST_FORM,
        WTF_CSRF_TIME_LIMIT=None,  # it ends with the session
    )
    signed_in: dict[str, tuple[str, float]] = {}  # kept here, so that signing out ends a copied cookie too

    @app.before_request
    def admit() -> ResponseReturnValue | None:
        if host_of(f"//{request.host}") not in options.hosts:
            text = "The console does not answer to this name. If it should, start it with: --url ADDRESS\n"
            return Response(text, 400, mimetype="text/plain")
        if request.endpoint in _OPEN:
            return None
        who, until = signed_in.get(session.get("id", ""), ("", 0))
        if until < time.time():
            wanted = request.full_path.rstrip("?") if request.method == "GET" else "/"
            return redirect(url_for("login", next=None if wanted == "/" else wanted))
        g.who = who
        if options.read_only and request.method == "POST" and request.endpoint != "logout":
            abort(403, "This console is read-only. Start one without --read-only to change anything.")
        if any("\0" in text for text in (request.path, *(v for _, v in request.values.items(multi=True)))):
            abort(400, "No text can hold a NUL character. Leave it out.")
        return None

    CSRFProtect(app)

    @app.after_request
    def restrict(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.route("/login", methods=["GET", "POST"])
    def login() -> ResponseReturnValue:
        if request.method == "GET":
            return render_template("login.html")
        if not hmac.compare_digest(request.form.get("token", "").strip().encode(), options.token.encode()):
            return render_template("login.html", refused=True), 401
        person = "".join(filter(str.isprintable, request.form.get("name", ""))).strip()[:60]
        session.clear()
        session["id"] = secrets.token_urlsafe()
        signed_in[session["id"]] = (f"{person or request.remote_addr} (console)", time.time() + _SESSION_SECONDS)
        wanted = request.args.get("next", "")
        return redirect(request.script_root + (wanted if re.fullmatch(r"/[a-z][!-~]*", wanted) else "/"), 303)

    @app.post("/logout")
    def logout() -> ResponseReturnValue:
        signed_in.pop(session["id"], None)
        session.clear()
        return redirect(url_for("login"), 303)
