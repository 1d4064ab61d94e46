"""Send requests to one server, with bounded retries, and keep credentials out of every message."""

import ssl
import time
from base64 import b64encode
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from urllib.parse import parse_qsl, unquote, urlsplit

from guard.blackbox.transport import LARGEST_ANSWER, Reply, exchange
from guard.version import __version__

RETRIED = (408, 425, 429, 500, 502, 503, 504)
FIRST_WAIT = 0.5
LONGEST_WAIT = 300.0
SHORTEST_SECRET = 4
PUBLIC_HEADERS = ("Accept", "Content-Type", "User-Agent")


class EndpointError(ConnectionError):
    """A request failed for good. ``status`` is the HTTP status, if there was an answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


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
        if not 0 < timeout < 1e9 or retries < 0:
            raise ValueError(f"timeout must be above 0 and retries at least 0, not {timeout} and {retries}.")
        self.name, self.timeout, self.retries = public_name(url.strip()), timeout, retries
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = {name.title(): value.strip() for name, value in headers.items()}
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
                if key not in PUBLIC_HEADERS
                for word in value.split()
            ),
            *(value for _, value in parse_qsl(parts.query)),
            *(field.rpartition("=")[2] for field in parts.query.split("&")),
            *(unquote(part or "") for part in (parts.username, parts.password)),
        ]
        self._secrets = sorted({s for s in given if len(s) >= SHORTEST_SECRET}, key=len, reverse=True)
        self._has_credentials = any(given)

    def request(
        self, body: bytes | None = None, headers: Mapping[str, str] | None = None, url: str | None = None
    ) -> Reply:
        """POST ``body``, or GET if there is none, and return the reply once it is a success."""
        url = url or self.name
        usual = {"Content-Type": "application/json", "User-Agent": f"backdoor-guard/{__version__}"}
        sent = {**usual, **self._headers, **(headers or {})}
        for attempt in range(self.retries + 1):
            status, wait = None, min(FIRST_WAIT * 2**attempt, 30)
            try:
                reply = exchange(url + self._query, body, sent, self.timeout, self._has_credentials)
            except (OSError, HTTPException) as error:
                reason = getattr(error, "reason", None)
                reason = reason if isinstance(reason, OSError) else error
                cause = self.excerpt(str(reason).encode())
                if isinstance(reason, ssl.SSLCertVerificationError):
                    cause += ". To trust a private authority, name its certificate in SSL_CERT_FILE."
                    break
            else:
                if len(reply.body) > LARGEST_ANSWER:
                    cause = f"its answer is over {LARGEST_ANSWER >> 20} MiB"
                    break
                if 200 <= reply.status < 300:
                    return reply
                status, cause = reply.status, f"HTTP {reply.status} {self.excerpt(reply.body)}"
                wait = max(wait, _retry_after(reply.headers.get("Retry-After", "")))
                if status not in RETRIED:
                    break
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


def _retry_after(value: str) -> float:
    """Return the seconds that the header asks for. It holds a number or a date."""
    if value.strip().isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return mktime_tz(date) - time.time() if date else 0.0
