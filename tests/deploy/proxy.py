"""A proxy on loopback in front of the real gateway, which fails when it is told to."""

import http.client
import socket
import ssl
import struct
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.deploy.cluster import free_port

RESET, LOSE, HANG = "reset", "lose the answer", "hang"


class FaultyProxy:
    """`before(call)` and `after(call, answer)` give None, a status to answer with, or one of the words above."""

    def __init__(self, folder, upstream, port=None):
        """`folder` holds a certificate for 127.0.0.1, its key and the CA."""
        self.port, self.upstream = port or free_port(), upstream
        self.address = f"127.0.0.1:{self.port}"
        self.serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.serving.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        self.trusting = ssl.create_default_context(cafile=folder / "ca.crt")
        self.passed, self.failed, self.open, self.clock_offset = Counter(), Counter(), set(), 0
        self.mend()

    def mend(self):
        self.before, self.after, self.breaks_handshakes = lambda call: None, lambda call, answer: None, False

    def __enter__(self):
        self.listen()
        return self

    def __exit__(self, *_):
        self.refuse()

    def listen(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.server.proxy, self.server.handle_error = self, lambda *_: None
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    def refuse(self):
        self.server.shutdown()
        self.server.server_close()
        self.hang_up()

    def hang_up(self):
        for connection in list(self.open):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        self.proxy = self.server.proxy
        if self.proxy.breaks_handshakes:
            self.proxy.failed["handshake"] += 1
            self.request.recv(4096)
            raise OSError
        self.request = self.proxy.serving.wrap_socket(self.request, server_side=True)
        self.proxy.open.add(self.request)
        super().setup()

    def finish(self):
        self.proxy.open.discard(self.request)
        super().finish()
        self.request.close()

    def do_POST(self):
        proxy, call = self.proxy, self.path.rpartition("/")[2]
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if not (fault := proxy.before(call)):
            with closing(http.client.HTTPSConnection(proxy.upstream, context=proxy.trusting, timeout=60)) as gateway:
                gateway.request(self.command, self.path, body, dict(self.headers))
                response = gateway.getresponse()
                answer = response.read()
            if not (fault := proxy.after(call, answer)):
                proxy.passed[call] += 1
                self.answer(response.status, answer)
                return
        proxy.failed[call] += 1
        if isinstance(fault, int):
            self.answer(fault, b"Something went wrong.")
            return
        if fault == HANG:
            self.rfile.read()
        self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    do_GET = do_POST

    def answer(self, status, body):
        date = formatdate(time.time() + self.proxy.clock_offset, usegmt=True)
        head = f"HTTP/1.1 {status} -\r\nDate: {date}\r\nContent-Length: {len(body)}\r\n\r\n"
        self.wfile.write(head.encode() + body)

    def log_message(self, *_):
        pass
