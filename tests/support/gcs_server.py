"""`python -m tests.support.gcs_server PORT`: gcp-storage-emulator behind a front.

The front adds what GCS documents and the emulator lacks: preconditions, generations, paging, 416,
decompressive transcoding, the limits of compose and batch, literal names, and many connections.
"""

import email.utils
import gzip
import http.server
import io
import json
import logging
import re
import sys
import threading
from datetime import datetime
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

_OBJECT = re.compile(
    r"(?:/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)/o(?:/(?P<name>[^/]+))?/?"
    r"(?:(?P<verb>compose|rewriteTo)(?:/b/(?P<to_bucket>[^/]+)/o/(?P<to_name>[^/]+))?)?"
)


class _Storage(Storage):
    def _object_path(self, bucket_name, file_name):
        return f"{bucket_name}/{file_name.encode().hex()}"

    def _bucket_soft_delete_retention_seconds(self, bucket_name):
        return 0

    def _write_config_to_file(self):
        """Nothing outlives the process, so no request needs to serialise every object."""


class _Refusal(Exception):
    """Holds a status and a message."""


class _Front(RequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    lock = threading.Lock()

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError("the body ended early")
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        try:
            with self.lock:
                reply = self.intercept(url.path, body) or self.emulate(body)
        except _Refusal as refusal:
            status, message = refusal.args
            reply = _json(status, {"error": {"code": status, "message": message}})
        self.wfile.writelines(reply)

    do_DELETE = do_GET = do_PATCH = do_POST = do_PUT = serve

    def emulate(self, body):
        connection = self.rfile, self.wfile
        self.rfile, self.wfile = io.BytesIO(body), io.BytesIO()
        try:
            getattr(RequestHandler, f"do_{self.command}")(self)
            return [self.wfile.getvalue()]
        finally:
            self.rfile, self.wfile = connection

    def intercept(self, path, body):
        """Refuses the request, answers it, or returns None to leave it to the emulator."""
        if path.startswith("/batch/") and body.count(b"application/http") > 100:
            raise _Refusal(400, "A batch holds at most 100 calls.")
        match = _OBJECT.fullmatch(path)
        if not match or "upload_id" in self.query:
            return None
        bucket, name = match["bucket"], unquote(match["name"] or self.query.get("name", ""))
        if bucket not in self.storage.buckets:
            raise _Refusal(404, "The specified bucket does not exist.")
        if self.command == "GET" and not name:
            return self.page(bucket)
        if match["verb"] == "rewriteTo":
            self.find(bucket, name, self.query.get("sourceGeneration"))
            bucket, name = match["to_bucket"], unquote(match["to_name"])
        if self.command != "POST":
            self.find(bucket, name, self.query.get("generation"))
        current = self.storage.objects.get(bucket, {}).get(name, {"generation": "0"})
        if self.query.get("ifGenerationMatch") not in (None, current["generation"]):
            raise _Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        if match["verb"] == "compose":
            return self.compose(json.loads(body), bucket, name)
        if match["verb"] == "rewriteTo":
            return self.rewrite(body, bucket, name)
        return self.download(current) if self.query.get("alt") == "media" else None

    def find(self, bucket, name, generation):
        found = self.storage.objects.get(bucket, {}).get(name)
        if not found or generation not in (None, found["generation"]):
            raise _Refusal(404, f"No such object: {bucket}/{name}")

    def compose(self, request, bucket, name):
        """Makes no MD5, as in GCS. The emulator's own also copies the result once per source."""
        names = [source["name"] for source in request["sourceObjects"]]
        if not 1 <= len(names) <= 32:
            raise _Refusal(400, "Compose takes 1 to 32 source objects.")
        for source in names:
            self.find(bucket, source, None)
        data = b"".join(self.storage.get_file(bucket, source) for source in names)
        crc = objects._crc32c(data)
        if request["destination"].get("crc32c", crc) != crc:
            raise _Refusal(400, objects.CRC32C_CHECKSUM_ERROR.format("...", crc))
        labels = request["destination"] | {"crc32c": crc}
        item = objects._make_object_resource("", bucket, name, None, str(len(data)), labels)
        self.storage.create_file(bucket, name, data, item)
        return _json(200, item)

    def rewrite(self, body, bucket, name):
        """Takes two calls, as a large copy does, and gives the copy the metadata in `body`."""
        if "rewriteToken" not in self.query:
            return _json(200, {"done": False, "rewriteToken": "half/way"})
        reply = self.emulate(body)
        self.storage.objects[bucket][name].update(json.loads(body or "{}"))
        return reply

    def page(self, bucket):
        items, prefixes = self.storage.get_file_list(
            bucket, self.query.get("prefix"), self.query.get("delimiter")
        )
        by_name = {item["name"]: item for item in items}
        after = unquote(self.query.get("pageToken", ""))
        names = sorted(name for name in [*by_name, *prefixes] if name > after)
        shown = names[: min(int(self.query.get("maxResults", 1000)), 1000)]
        page = {
            "kind": "storage#objects",
            "items": [by_name[name] for name in shown if name in by_name],
            "prefixes": [name for name in shown if name not in by_name],
            "nextPageToken": len(shown) < len(names) and quote(shown[-1]),
        }
        return _json(200, {key: value for key, value in page.items() if value})

    def download(self, item):
        data = memoryview(self.storage.get_file(item["bucket"], item["name"]))
        headers = {
            "Last-Modified": email.utils.format_datetime(datetime.fromisoformat(item["updated"])),
            "X-Goog-Generation": item["generation"],
            "X-Goog-Stored-Content-Length": len(data),
        }
        if item.get("contentEncoding") == "gzip":
            if "gzip" not in self.headers.get("Accept-Encoding", ""):
                return _reply(200, gzip.decompress(data), headers)
            headers["Content-Encoding"] = "gzip"
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not span:
            return _reply(200, data, headers)
        first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
        if first >= len(data):
            raise _Refusal(416, "The requested range cannot be satisfied.")
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return _reply(206, data[first : last + 1], headers)


def _reply(status, body, headers):
    lines = [f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}", f"Content-Length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return ["\r\n".join([*lines, "", ""]).encode(), body]


def _json(status, content):
    return _reply(status, json.dumps(content).encode(), {"Content-Type": "application/json"})


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


def main(port):
    logging.disable()
    storage = _Storage(use_memory_fs=True)
    _Server(("127.0.0.1", port), lambda *request: _Front(storage, *request)).serve_forever()


if __name__ == "__main__":
    main(int(sys.argv[1]))
