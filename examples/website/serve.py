"""A site that keeps the key, and requests a token for each visitor. See docs/browsers.md."""

import json
import os
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

SERVER = os.environ.get("WORLD_SERVER", "http://127.0.0.1:8000")
HEADERS = {"Authorization": f"Bearer {os.environ['WORLD_KEY']}", "Content-Type": "application/json"}


class Site(SimpleHTTPRequestHandler):
    def do_POST(self) -> None:
        asked = {"model": "tabletop", "user": self.path.removeprefix("/token/")}  # A real site names who is signed in.
        token = json.load(urlopen(Request(f"{SERVER}/v1/tokens", json.dumps(asked).encode(), HEADERS)))["token"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"server": SERVER, "token": token}).encode())


os.chdir(Path(__file__).parent)
ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", 8080))), Site).serve_forever()
