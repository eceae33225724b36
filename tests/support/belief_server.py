"""A loopback chat server that answers from a list."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextmanager
def belief_server(replies):
    """Yields the base URL and the list of requests. A number among the replies is sent as that HTTP status."""
    replies, requests = iter(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = next(replies)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            usage = {"prompt_tokens": 40, "completion_tokens": 5}
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}], "usage": usage}).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
