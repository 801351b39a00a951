"""An example receiver for the webhook actuator. Replace `SIZES` with calls to your provider.

usage: WEBHOOK_SECRET=... python webhook_receiver.py PORT
"""

import hmac
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

SIZES = {}
REMOVED = set()  # Keep these keys durably, and store each together with its removal.


def act(request):
    pool = request["cluster"], request["pool"]
    size = SIZES.setdefault(pool, 0)
    if request["action"] == "scale_up":
        SIZES[pool] = max(size, request["size"])
    elif request["action"] == "remove" and request["key"] not in REMOVED:
        if size <= request["min"]:
            return 409, {"error": "the pool is at its minimum"}
        REMOVED.add(request["key"])
        SIZES[pool] = size - 1  # and delete exactly the machine of request["node"]
    elif request["action"] == "withdraw":
        return 409, {"error": "this provider cannot withdraw machines"}
    return 200, {"size": SIZES[pool], "can_remove": True}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(min(int(self.headers["Content-Length"]), 2**22))
        sent_at = self.headers.get("X-Fleetscale-Timestamp", "")
        signed = hmac.new(os.environ["WEBHOOK_SECRET"].encode(), sent_at.encode() + b"." + body, "sha256")
        given = self.headers.get("X-Fleetscale-Signature", "").encode()
        if (
            hmac.compare_digest(given, f"sha256={signed.hexdigest()}".encode())
            and abs(time.time() - int(sent_at)) < 300
        ):
            status, answer = act(json.loads(body))
        else:
            status, answer = 401, {"error": "bad or old signature"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Receiver).serve_forever()
