"""Requests to one OData service: paced, retried, bounded, and never sent anywhere else."""

import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlencode

import httpx
import msgspec
import tenacity
from msgspec import Struct

from tieout.config import OData
from tieout.model.errors import ConfigError, Outage, TieoutError, redact
from tieout.model.times import duration

LARGEST_ANSWER = 64_000_000
_ATTEMPTS, _MOST_REDIRECTS = 5, 5
# A request sits out a Retry-After of up to 30 s. Later requests obey one of up to an hour.
_LONGEST_WAIT, _LONGEST_PAUSE = 30, 3600
_PASSING = (408, 429, 500, 502, 503, 504)

_lock = threading.Lock()
_turns: dict[str, float] = {}  # when each service may next be asked, by any table


class Refused(TieoutError):
    """The service does not have, or does not do, what was asked."""


class _Passing(Outage):
    pass


class Answer(Struct):
    url: httpx.URL
    headers: httpx.Headers
    body: bytes


def moment(header: str | None) -> datetime | None:
    try:
        found = parsedate_to_datetime(header or "")
    except ValueError:
        return None
    return found if found.tzinfo else found.replace(tzinfo=UTC)


class Client:
    def __init__(self, service: OData) -> None:
        self._service, self._root = service, httpx.URL(service.url)
        self._seconds = duration(service.timeout).total_seconds()
        self.shown = str(self._root.copy_with(query=None)).rstrip("/")
        headers = httpx.Headers({"Cache-Control": "no-cache"})
        if service.authorization:
            headers["Authorization"] = service.authorization
        headers.update(service.headers)
        # Loading certificates is slow, and plain HTTP needs none.
        self._http = httpx.Client(headers=headers, timeout=self._seconds, verify=self._root.scheme == "https")

    def close(self) -> None:
        self._http.close()

    def url(self, path: str, options: Mapping[str, object]) -> httpx.URL:
        """A space is %20, since some services take + for a plus."""
        query = urlencode([*self._root.params.multi_items(), *options.items()], quote_via=quote, safe="$,'():")
        return httpx.URL(f"{self.shown}/{quote(path, safe='$/')}{'?' if query else ''}{query}")

    def follow(self, origin: httpx.URL, link: str) -> httpx.URL:
        try:
            url = origin.join(link)
        except (httpx.InvalidURL, ValueError):
            raise TieoutError(f"{self.shown} links to something that is no address. Check the service.") from None
        if (url.scheme, url.host, url.port) != (self._root.scheme, self._root.host, self._root.port):
            raise ConfigError(
                f"{self.shown} sends us on to {url.scheme}://{url.netloc.decode()[:200]}, which gets no credentials. "
                "If that is the service's own address, put it in odata.url; if it is a login page, check [odata]."
            )
        return url

    def get(self, url: httpx.URL, accept: str) -> Answer:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Passing),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=3),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            reraise=True,
        )
        for _ in range(_MOST_REDIRECTS):
            found = retrying(self._once, url, accept)
            if isinstance(found, Answer):
                return found
            url = self.follow(url, found)
        raise Outage(f"{self.shown} redirects without end. Check odata.url and the credentials.")

    def _once(self, url: httpx.URL, accept: str) -> Answer | str:
        """The answer, or where to ask instead."""
        self._wait_for_turn()
        try:
            with self._http.stream("GET", url, headers={"Accept": accept}) as response:
                body = self._body(response)
        except httpx.HTTPError as error:
            raise _Passing(f"{self.shown} gave no whole answer: {error}. Check it, and odata.url.") from None
        status = response.status_code
        if status == 200:
            return Answer(url, response.headers, body)
        if response.has_redirect_location:
            return response.headers["Location"]
        said = f"{self.shown} answers HTTP {status} for {url.path.rpartition('/')[2]}{_reason(body)}."
        if status in _PASSING:
            self._pause(response.headers)
            raise _Passing(f"{said}{' Lower odata.rate.' if status == 429 else ''}")
        if status == 401:
            raise Outage(f"{said} Check `user` and `password`, or `token`, in [odata].")
        if status in (400, 403, 404, 405, 406, 501):
            raise Refused(f"{said} Check odata.url, the table's `entity` and the user's rights.")
        raise Outage(f"{said} Check the service.")

    def _body(self, response: httpx.Response) -> bytes:
        body, deadline = bytearray(), time.monotonic() + self._seconds
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > LARGEST_ANSWER:
                raise TieoutError(f"An answer of {self.shown} is over {LARGEST_ANSWER:,} bytes. Lower odata.page_size.")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("it took longer than odata.timeout")
        return bytes(body)

    def _wait_for_turn(self) -> None:
        with _lock:
            now = time.monotonic()
            wait = max(0, _turns.get(self.shown, now) - now)
            if wait > max(_LONGEST_WAIT, 10 / self._service.rate):
                raise Outage(f"{self.shown} has asked us to stay away for {wait:.0f} s more. Lower odata.rate.")
            _turns[self.shown] = now + wait + 1 / self._service.rate
        time.sleep(wait)

    def _pause(self, headers: httpx.Headers) -> None:
        asked = headers.get("Retry-After", "")
        until, now = moment(asked), moment(headers.get("Date")) or datetime.now(UTC)
        seconds = (until - now).total_seconds() if until else float(asked) if asked.isdecimal() else 0
        with _lock:
            _turns[self.shown] = max(_turns[self.shown], time.monotonic() + min(seconds, _LONGEST_PAUSE))


def _reason(body: bytes) -> str:
    try:
        document: Any = msgspec.json.decode(body)
        message = (document.get("error") or document["odata.error"])["message"]
        text = message["value"] if isinstance(message, dict) else message
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ""
    return f": {redact(str(text))[:300]!r}"
