"""One HTTP exchange, which ends on time and shows its credentials to the named server only.

It uses urllib.request, which logs nothing: other clients log each URL, with any key in its query.
"""

import http.client
import socket
import threading
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

LARGEST_ANSWER = 2**26


@dataclass(frozen=True)
class Reply:
    """A server's answer. The body stops one byte past ``LARGEST_ANSWER``."""

    status: int
    headers: Message
    body: bytes


class _Connection(http.client.HTTPConnection):
    """Remembers its socket, which urllib lets go of before the body is read."""

    held: socket.socket | None = None

    def connect(self) -> None:
        super().connect()
        self.held = self.sock

    def send(self, data: Any) -> None:
        try:
            super().send(data)
        except (BrokenPipeError, ConnectionResetError):
            if self.held is None:
                raise  # Otherwise the server may have hung up after saying that the request is too large.

    def cut(self) -> None:
        if open_socket := self.held or self.sock:
            with suppress(OSError):
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)


class _SecureConnection(_Connection, http.client.HTTPSConnection):
    pass


class _Handler(urllib.request.AbstractHTTPHandler):
    """Opens one connection, and cuts it when the time is up: a socket's timeout covers only one read."""

    def __init__(self) -> None:
        super().__init__()
        self.late = False
        self._connection: _Connection | None = None

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connect(host: str, **options: Any) -> _Connection:
            self._connection = (_SecureConnection if request.type == "https" else _Connection)(
                host, **options
            )
            return self._connection

        return self.do_open(connect, request)

    def expire(self) -> None:
        self.late = True
        if self._connection:
            self._connection.cut()

    https_open = http_open
    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_


def exchange(url: str, body: bytes | None, headers: Mapping[str, str], timeout: float, secret: bool) -> Reply:
    """POST ``body``, or GET if there is none. It follows no redirect, which could lead to another host.

    ``secret`` says that the request carries credentials.
    """
    opener, handler = urllib.request.OpenerDirector(), _Handler()
    opener.add_handler(handler)
    if _may_use_proxy(url, secret):
        opener.add_handler(urllib.request.ProxyHandler())
    timer = threading.Timer(timeout, handler.expire)
    timer.start()
    try:
        with opener.open(urllib.request.Request(url, body, dict(headers)), timeout=timeout) as response:
            reply = Reply(response.status, response.headers, response.read(LARGEST_ANSWER + 1))
            if response.length and len(reply.body) <= LARGEST_ANSWER:
                raise http.client.HTTPException("the answer was cut short")
    except (OSError, http.client.HTTPException):
        if not handler.late:
            raise
    finally:
        timer.cancel()
    if handler.late:
        raise TimeoutError(f"no whole answer came within {timeout:g} s")
    return reply


def _may_use_proxy(url: str, secret: bool) -> bool:
    """A proxy sees all of a plain request, and cannot reach this machine's own addresses."""
    parts = urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    try:
        local = ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        local = host.rpartition(".")[2] == "localhost"
    return not local and (parts.scheme == "https" or not secret)
