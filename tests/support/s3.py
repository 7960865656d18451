"""moto's S3 server on loopback, in a process of its own. It logs each request, and can be told to fail."""

import contextlib
import json
import logging
import multiprocessing
import re
import socket
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    target: str
    uploaded: int
    downloaded: int
    is_copy: bool


class Server:
    def __init__(self, folder, port):
        self._log, self._fault, self.url = folder / "log", folder / "fault", f"http://127.0.0.1:{port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",
            "no_proxy": "127.0.0.1",
        }

    def new_bucket(self, name):
        self.heal()
        self._ask(name, "PUT")
        return f"s3://{name}"

    def keys(self, bucket):
        return re.findall("<Key>(.*?)</Key>", self._ask(bucket.removeprefix("s3://") + "?list-type=2"))

    def unfinished_uploads(self, bucket):
        return re.findall("<Key>(.*?)</Key>", self._ask(bucket.removeprefix("s3://") + "?uploads"))

    def take_requests(self):
        lines = self._log.read_text().splitlines()
        self._log.write_text("")
        return [Request(*json.loads(line)) for line in lines]

    def fail(self, pattern, how, every=1):
        """Each `every`-th request whose method and target match, from the next on. `how` is a status, or "reset"."""
        self._fault.write_text(json.dumps([pattern, how, every]))

    def heal(self):
        self._fault.unlink(missing_ok=True)

    def _ask(self, target, method="GET"):
        request = urllib.request.Request(f"{self.url}/{target}", method=method)
        request.add_header("Authorization", "AWS4-HMAC-SHA256 Credential=testing/20200101/us-east-1/s3/aws4_request")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.read().decode()

    def serve(self, listener):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server
        from werkzeug.wrappers import Request as Incoming
        from werkzeug.wrappers import Response

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        store, matches = create_backend_app("s3"), {}

        def fault_for(request):
            pattern, how, every = json.loads(rule := self._fault.read_text()) if self._fault.exists() else ("$^", 0, 1)
            if re.search(pattern, f"{request.method} {request.full_path}"):
                matches[rule] = matches.get(rule, -1) + 1
                return how if matches[rule] % every == 0 else None
            return None

        @Incoming.application
        def application(request):
            if (how := fault_for(request)) is None:
                response = Response.from_app(store, request.environ, buffered=True)
            else:
                request.get_data()
                response = Response("<Error><Code>Trouble</Code><Message>on purpose</Message></Error>", 503)
                if how == "reset":
                    request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
                else:
                    response.status_code = how
            sizes = request.content_length or 0, len(response.get_data()) * (request.method == "GET")
            with self._log.open("a") as log:
                print(
                    json.dumps([request.method, request.full_path, *sizes, "X-Amz-Copy-Source" in request.headers]),
                    file=log,
                )
            return response

        make_server("127.0.0.1", 0, application, threaded=True, fd=listener.fileno()).serve_forever()


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(Path(folder), listener.getsockname()[1])
        process = multiprocessing.get_context("fork").Process(target=server.serve, args=(listener,), daemon=True)
        process.start()
        try:
            yield server
        finally:
            process.kill()
            process.join()
