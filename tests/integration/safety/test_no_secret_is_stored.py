"""Run what writes files against targets that repeat their secrets, and search everything for them."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.cli import cli
from tests.unit.spec.support import spec

MARK = "Zq81x"
SECRETS = f"--api-key={MARK}-one --token {MARK}-two {MARK}-three"

# It tells all it knows wherever it can, and fails every request.
PROGRAM = """
import json, os, sys
known = f"{sys.argv} {os.environ['HARNESS_API_KEY']} {os.environ['LICENCE']}"
print(known, file=sys.stderr)
if sys.argv[1] == "--refuse":
    print(json.dumps({"unsupported": known}))
    sys.exit(2)
if sys.argv[1] == "--babble":
    sys.exit(print(known))
print(json.dumps({"format": "harness.events", "version": 1, "clock": "virtual", "target": known, "argv": sys.argv}))
for request in json.load(sys.stdin)["requests"]:
    at = {"t_ms": request["arrival_time_ms"], "request": request["id"]}
    print(json.dumps(at | {"kind": "arrived"}))
    print(json.dumps(at | {"kind": "terminal", "status": "failed", "output_length": 0, "reason": known}))
sys.exit(sys.argv[1] == "--crash")
"""


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"error": {"message": f"{self.path} {self.headers.get('Authorization')}"}}).encode()
        self.send_response(500)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/?key={MARK}-query#model=m"
        server.shutdown()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARNESS_API_KEY", f"{MARK}-bearer")
    Path("sim.py").write_text(PROGRAM)
    Path("spec.json").write_text(json.dumps(spec()))


def program(mode):
    return f"command:env LICENCE={MARK}-four {sys.executable} sim.py --{mode} {SECRETS}"


def leaks(said):
    files = {str(path): path.read_bytes().decode(errors="replace") for path in Path().rglob("*") if path.is_file()}
    texts = files | {"the terminal": said, "a file's name": "\n".join(files)}
    return {name: line for name, text in texts.items() for line in text.splitlines() if MARK in line}


def run_commands(target):
    lines = [
        "replay spec.json --events e.jsonl --report-json r.json --report-jsonl r.jsonl --target",
        "compare spec.json --against offline --target",
        "compare spec.json --against",
    ]
    results = [CliRunner().invoke(cli, [*line.split(), target]) for line in lines]
    assert all(isinstance(result.exception, SystemExit | None) for result in results)
    assert results[1].exit_code
    return "\n".join(result.output for result in results)


@pytest.mark.parametrize("mode", ["lie", "crash", "refuse", "babble"])
def test_commands_on_a_program(mode):
    said = run_commands(program(mode))
    assert "sim.py" in said
    assert not leaks(said)


def test_commands_on_a_server(url, monkeypatch):
    said = run_commands(url)
    monkeypatch.delenv("HARNESS_API_KEY")
    said += run_commands(url.replace("//", f"//me:{MARK}-password@"))
    assert "127.0.0.1" in said
    assert not leaks(said)


@pytest.mark.parametrize("target", [f"./sim {SECRETS}", f"command:./sim '{SECRETS}", f"command:KEY={MARK} ./sim"])
def test_a_mistyped_target(target):
    assert not leaks(run_commands(target))


def test_a_hunt():
    result = CliRunner().invoke(cli, ["hunt", "--against", program("lie"), "--seed", "1", "--max-seconds", "5"])
    assert result.exit_code == 1
    assert not leaks(result.output)


def test_the_suite(url):
    assert CliRunner().invoke(cli, ["init"]).exit_code == 0
    targets = [program("lie"), program("lie") + "-other", program("crash"), program("refuse"), url]
    words = ["--conformance", "fixtures", "--junitxml=junit.xml", "-v", "-rA"]
    command = [sys.executable, "-m", "pytest", *words, *(f"--conformance-target={target}" for target in targets)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CI": "true"})
    assert result.returncode == 1
    assert len(json.loads(Path(".pytest_cache/v/cache/nodeids").read_text())) == len(targets)
    assert list(Path("conformance-failures").rglob("view.html"))
    assert not leaks(result.stdout + result.stderr)
