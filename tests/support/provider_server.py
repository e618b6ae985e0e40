"""The HTTP server that the fake providers are built on."""

import socket
from http.server import ThreadingHTTPServer

_used_ports = set()


class ProviderServer(ThreadingHTTPServer):
    """Listens on a port that no earlier provider in this process has had.

    A process remembers what the server at an address has refused, so a reused port would carry one test's
    lessons into another.
    """

    request_queue_size = 512

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def server_bind(self):
        super().server_bind()
        while self.server_port in _used_ports:
            self.socket.close()
            self.socket, self.server_address = socket.socket(), ("127.0.0.1", 0)
            super().server_bind()
        _used_ports.add(self.server_port)
