"""As much of the Hugging Face hub as `datasets` needs to stream one data set, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "1" * 40


def answer(name, files, path):
    """The body for a path, or None."""
    entries = [
        {"type": "file", "path": file, "size": len(data), "oid": COMMIT}
        for file, data in files.items()
    ]
    entries.append({"type": "directory", "path": "data", "oid": COMMIT})
    if found := re.fullmatch(f"/datasets/{name}/resolve/[^/]+/(.*)", path):
        return files.get(found[1])
    if found := re.fullmatch(f"/api/datasets/{name}/tree/[^/]+/?(.*)", path):
        inside = [each for each in entries if each["path"].rpartition("/")[0] == found[1]]
        return json.dumps(inside).encode() if inside else None
    if re.fullmatch(f"/api/datasets/{name}(/revision/[^/]+)?", path):
        siblings = [{"rfilename": file} for file in files]
        return json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()
    return None


@contextmanager
def serving_data_set(name, files):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = answer(name, files, unquote(urlparse(self.path).path))
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(404 if body is None else 206 if span else 200)
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            body = body or b""
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            body = body[int(span[1]) : int(span[2]) + 1] if span else body
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
