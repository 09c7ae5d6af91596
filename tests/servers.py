"""Throwaway servers on loopback."""

import contextlib
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psycopg

SCHEMA = """
create table orders (id integer primary key, total numeric);
create table "li""nes" (order_id integer, n integer, item text, primary key (order_id, n));
create table log (event text);
create table old (id integer primary key);
insert into orders values (1, 19.99), (2, 0);
insert into "li""nes" values (1, 1, 'tea');
insert into log values ('a'), ('b');
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    options = "-F"  # no waiting for the disk

    @staticmethod
    def binaries():
        found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
        return next((Path(path).resolve().parent for path in found if path), None)

    def __enter__(self):
        self.folder, self.port = tempfile.mkdtemp(), free_port()
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if self.user:
            shutil.chown(self.folder, self.user)
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop()
        # A database for each test makes gigabytes, so the run does not wait for their removal.
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(["sh", "-c", 'rm -rf "$0" &', self.folder], check=True, **quiet)

    def _run(self, program, *args):
        command = [self.binaries() / program, "-D", f"{self.folder}/data", *args]
        subprocess.run(command, check=True, user=self.user, cwd=self.folder, capture_output=True)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder} {self.options}"
        self._run("pg_ctl", "-w", "-l", f"{self.folder}/log", "-o", options, "start")

    def stop(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def create_database(self, name):
        base = f"postgresql://postgres@127.0.0.1:{self.port}"
        with psycopg.connect(f"{base}/postgres", autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return f"{base}/{name}"


class PgBouncer:
    """A proxy that gives each transaction whichever of a few connections is free."""

    def __init__(self, server):
        self.server = server

    @staticmethod
    def program():
        return shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")

    def __enter__(self):
        self.folder, self.port = tempfile.mkdtemp(), free_port()
        Path(self.folder).chmod(0o755)
        Path(self.folder, "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.server.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 6\n"
            "server_round_robin = 1\n"
        )
        command = [self.program(), "-q", f"{self.folder}/ini"]
        self.process = subprocess.Popen(command, user=self.server.user)
        for _ in range(200):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                break
            time.sleep(0.025)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)


@contextlib.contextmanager
def http_server(answer):
    """Serve `answer(request, body) -> (status, bytes, *header pairs)`, and give the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request = self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, body, *headers = answer(self, request)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def execute(target, script):
    if str(target).startswith("postgresql"):
        with psycopg.connect(target) as connection:
            connection.execute(script)
    else:
        with contextlib.closing(sqlite3.connect(target)) as connection:
            connection.executescript(script)
