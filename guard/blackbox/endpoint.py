"""Send requests to one server, with bounded retries, and keep credentials out of every message.

It uses urllib.request, which logs nothing: other clients log each URL, with any key in its query.
"""

import time
import urllib.request
from base64 import b64encode
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import parse_qsl, unquote, urlsplit

RETRIED = (408, 425, 429, 500, 502, 503, 504)
FIRST_WAIT = 0.5
LONGEST_WAIT = 300.0
LARGEST_ANSWER = 2**26
SHORTEST_SECRET = 4


class EndpointError(ConnectionError):
    """A request failed for good. ``status`` is the HTTP status, if there was an answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the credentials to a host that the user did not name."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def public_name(url: str) -> str:
    """Return a URL without its user, password, query and fragment."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


class Endpoint:
    """One URL, and the paths beside it. A user and password in it become basic authentication."""

    def __init__(self, url: str, headers: Mapping[str, str], timeout: float, retries: int) -> None:
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError("The URL must look like https://host/path. Percent-encode any password in it.")
        if not timeout > 0 or retries < 0:
            raise ValueError(f"timeout must be above 0 and retries at least 0, not {timeout} and {retries}.")
        self.name, self.timeout, self.retries = public_name(url.strip()), timeout, retries
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = {name: value.strip() for name, value in headers.items()}
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers.setdefault("Authorization", f"Basic {b64encode(login.encode()).decode()}")
        for name, value in self._headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"The header {name} has a line break, or a character that is not ASCII.")
        given = [
            *(
                word
                for key, value in self._headers.items()
                if key.lower() != "content-type"
                for word in value.split()
            ),
            *(value for _, value in parse_qsl(parts.query)),
            *(field.rpartition("=")[2] for field in parts.query.split("&")),
            *(unquote(part or "") for part in (parts.username, parts.password)),
        ]
        self._secrets = sorted({s for s in given if len(s) >= SHORTEST_SECRET}, key=len, reverse=True)
        self._opener = urllib.request.build_opener(_NoRedirects)

    def request(self, body: bytes | None, url: str | None = None) -> bytes:
        """POST ``body``, or GET if there is none, and return the answer's body."""
        url = url or self.name
        headers = {"Content-Type": "application/json", **self._headers}
        for attempt in range(self.retries + 1):
            status, wait = None, min(FIRST_WAIT * 2**attempt, 30)
            try:
                request = urllib.request.Request(url + self._query, body, headers)
                with self._opener.open(request, timeout=self.timeout) as response:
                    answer = response.read(LARGEST_ANSWER + 1)
                    if len(answer) > LARGEST_ANSWER:
                        cause = f"its answer is over {LARGEST_ANSWER >> 20} MiB"
                        break
                    if response.length:
                        raise HTTPException("the answer was cut short")
                    return answer
            except HTTPError as error:
                status, cause = error.code, f"HTTP {error.code} {self.excerpt(_body_of(error))}"
                wait = max(wait, _retry_after(error.headers.get("Retry-After", "")))
                if status not in RETRIED:
                    break
            except (OSError, HTTPException) as error:
                cause = self.excerpt(str(getattr(error, "reason", error)).encode())
            if wait > LONGEST_WAIT:
                cause += f", and it asks for a wait of {wait:.0f} s"
                break
            if attempt < self.retries:
                time.sleep(wait)
        # Raised out here, so that no earlier exception, which may hold the URL, is chained to it.
        raise EndpointError(f"{url} failed on try {attempt + 1}: {cause}", status)

    def excerpt(self, body: bytes) -> str:
        """Quote the start of what a server said, which may echo the credentials."""
        text = body.decode(errors="replace")
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return repr(text[:300])


def _body_of(error: HTTPError) -> bytes:
    try:
        with error:
            return error.read(2**16)
    except (OSError, HTTPException):
        return b""


def _retry_after(value: str) -> float:
    """Return the seconds that the header asks for. It holds a number or a date."""
    if value.strip().isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return mktime_tz(date) - time.time() if date else 0.0
