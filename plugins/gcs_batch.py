"""Many calls to GCS in one request, as the parts of a `multipart/mixed` body."""

import os
import re
from collections.abc import Sequence

from fsio.errors import UnavailableError
from fsio.plugins.gcs_session import GCSSession


def call(session: GCSSession, requests: Sequence[str]) -> list[tuple[int, bytes]]:
    """Sends HTTP requests that have no body, and returns the status and body of each answer."""
    boundary = os.urandom(16).hex()
    opening = f"--{boundary}\r\nContent-Type: application/http\r\nContent-ID: "
    parts = [f"{opening}<{index}>\r\n\r\n{text}\r\n\r\n\r\n" for index, text in enumerate(requests)]
    body = "".join([*parts, f"--{boundary}--"]).encode()
    headers = {"Content-Type": f"multipart/mixed; boundary={boundary}"}
    reply = session.request("POST", "/batch/storage/v1", {}, headers, [body])
    return read_answers(reply.read(), reply.headers.get_boundary(""), len(requests))


def read_answers(body: bytes, boundary: str, count: int) -> list[tuple[int, bytes]]:
    """Splits a batch's reply. Its parts are matched by `Content-ID`, or else by their order."""
    answers = {}
    for place, part in enumerate(body.split(f"--{boundary}".encode())[1:-1]):
        named = re.search(rb"(?im)^Content-ID: *<response-(\d{1,9})>", part)
        answer = re.search(rb"(?ms)^HTTP/1\.1 (\d{3})(?:.*?\r?\n\r?\n(.*))?", part)
        if answer:
            answers[int(named[1]) if named else place] = int(answer[1]), (answer[2] or b"").strip()
    if answers.keys() != set(range(count)):
        raise UnavailableError("the reply to a batch does not answer every call")
    return [answers[index] for index in range(count)]
