"""`python -m tests.support.gcs_server PORT COMPOSE [TLS FILES]`: gcp-storage-emulator and a front.

The front adds what GCS documents and the emulator lacks: preconditions, generations, paging, 416,
decompressive transcoding, the limits of compose and batch, literal names, many connections,
and real folders in buckets whose names end in `-hns`. `COMPOSE` is "front" or "emulator".
"""

import collections
import email.utils
import gzip
import http.server
import io
import json
import logging
import re
import ssl
import sys
import threading
from datetime import datetime
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

from tests.support.certificates import Certificates

_OBJECT = re.compile(
    r"(?:/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)/o(?:/(?P<name>[^/]+))?/?"
    r"(?:(?P<verb>compose|rewriteTo)(?:/b/(?P<to_bucket>[^/]+)/o/(?P<to_name>[^/]+))?)?"
)
_FOLDER = re.compile(r"/storage/v1/b/([^/]+-hns)/(storageLayout|folders)(?:/([^/]+))?")


class _Storage(Storage):
    def __init__(self):
        self.folders = collections.defaultdict(set)
        super().__init__(use_memory_fs=True)

    def create_file(self, bucket_name, file_name, *others, **options):
        super().create_file(bucket_name, file_name, *others, **options)
        if bucket_name.endswith("-hns"):
            ends = [slash.end() for slash in re.finditer("/", file_name)]
            self.folders[bucket_name] |= {file_name[:end] for end in ends}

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
        self.path = self.path.replace(";", "%3B")  # The emulator would end the name there.
        connection = self.rfile, self.wfile
        self.rfile, self.wfile = io.BytesIO(body), io.BytesIO()
        try:
            getattr(RequestHandler, f"do_{self.command}")(self)
            head, gap, content = self.wfile.getvalue().partition(b"\r\n\r\n")
            if isinstance(self.connection, ssl.SSLSocket):
                head = head.replace(b"Location: http:", b"Location: https:")
            return [head + gap, content]
        finally:
            self.rfile, self.wfile = connection

    def intercept(self, path, body):
        """Refuses the request, answers it, or returns None to leave it to the emulator."""
        if path.startswith("/batch/") and body.count(b"application/http") > 100:
            raise _Refusal(400, "A batch holds at most 100 calls.")
        if match := _FOLDER.fullmatch(path):
            return self.folder(match[1], match[2], unquote(match[3] or ""))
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
        if match["verb"] == "compose" and self.server.composer == "front":
            return self.compose(json.loads(body), bucket, name)
        if match["verb"] == "rewriteTo":
            return self.rewrite(body, bucket, name)
        return self.download(current) if self.query.get("alt") == "media" else None

    def folder(self, bucket, verb, name):
        folders = self.storage.folders[bucket]
        if verb == "storageLayout":
            return _json(200, {"hierarchicalNamespace": {"enabled": True}})
        if not name:
            start, end = self.query.get("startOffset", ""), self.query["endOffset"]
            found = [n for n in sorted(folders) if n.startswith(self.query.get("prefix", ""))]
            return _json(200, {"items": [{"name": n} for n in found if start <= n < end]})
        if name not in folders:
            raise _Refusal(404, "The folder does not exist.")
        if self.command == "DELETE":
            others = [*self.storage.objects.get(bucket, ()), *folders - {name}]
            if any(other.startswith(name) for other in others):
                raise _Refusal(409, "The folder you tried to delete is not empty.")
            folders.remove(name)
        return _json(200, {"name": name})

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
        for source in names if request.get("deleteSourceObjects") else ():
            self.storage.delete_file(bucket, source)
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
        if self.query.get("includeFoldersAsPrefixes") == "true":
            if self.query.get("delimiter") != "/":
                raise _Refusal(400, "includeFoldersAsPrefixes needs the delimiter /.")
            child = re.compile(re.escape(self.query.get("prefix", "")) + "[^/]*/")
            prefixes = {*prefixes, *filter(child.fullmatch, self.storage.folders[bucket])}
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


def main(port, composer="front", *tls):
    logging.disable()
    storage = _Storage()
    server = _Server(("127.0.0.1", int(port)), lambda *request: _Front(storage, *request))
    server.composer = composer
    if tls:
        context = Certificates(*tls).server_context()
        server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
