"""URLs, models, keys, and servers that cannot be used."""

import json
import re
import socket
import ssl
import subprocess
from base64 import b64encode

import pytest
from aiohttp import web
from click.testing import CliRunner

from harness.cli import cli
from harness.targets.http.endpoint import KEY_VARIABLE
from tests.builders import aggregated

SECRET = "hunter2-secret"


def run(url, *arguments, command="replay"):
    spec = json.dumps(aggregated([(0, 8, 2)]))
    return CliRunner().invoke(cli, [command, "-", "--target", url, *arguments], input=spec, catch_exceptions=False)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_any_usual_base_url(serve, path):
    assert "1 of 1 completed" in run(serve().url + path).output


@pytest.mark.parametrize(("models", "status"), [(("a", "b"), 2), ((), 3)])
def test_a_model_must_be_named_unless_there_is_one(serve, models, status):
    server = serve(models=models)
    result = run(server.url)
    assert (result.exit_code, "#model=NAME" in result.stderr) == (status, True)
    assert run(f"{server.url}#model=org/b+c@1").exit_code == 0
    assert server.bodies[0]["model"] == "org/b+c@1"


@pytest.mark.parametrize(
    "url",
    [
        "http://",
        "http://127.0.0.1:port",
        "http://[::1",
        f"http://me:{SECRET}/x@127.0.0.1",
        f"htp://me:{SECRET}@127.0.0.1",
        *(f"URL#{settings}" for settings in ("modle=a", "model=", "tokens=9-3", "tokens=5", "seed=-1")),
    ],
)
def test_a_bad_url_is_bad_input(serve, url):
    result = run(url.replace("URL", serve().url))
    assert (result.exit_code, SECRET in result.output) == (2, False)


@pytest.mark.parametrize(("listens", "message"), [(False, "no connection"), (True, "no answer within 0.1 s")])
def test_an_unreachable_server_could_not_run(listens, message):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        result = run(f"http://127.0.0.1:{ours.getsockname()[1]}", *["--target-timeout", "0.1"] * listens)
    assert (result.exit_code, message in result.stderr) == (3, True)


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, whose certificate for 127.0.0.1 nobody trusts yet."""
    monkeypatch.chdir(tmp_path)
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out certificate.pem"
    subprocess.run([*make.split(), "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certificate.pem", "key.pem")
    return context


def test_https_needs_a_trusted_certificate(serve, tls, monkeypatch):
    server = serve(tls=tls)
    refused = run(server.url)
    assert (refused.exit_code, server.requests) == (3, [])
    assert re.search(r"its certificate is refused \(self.signed certificate\).*SSL_CERT_FILE", refused.stderr)
    monkeypatch.setenv("SSL_CERT_FILE", "certificate.pem")
    assert "1 of 1 completed" in run(server.url).output


def test_the_wrong_scheme_is_explained(serve, tls):
    for url in (serve().url.replace("http:", "https:"), serve(tls=tls).url.replace("https:", "http:")):
        result = run(url)
        assert (result.exit_code, "check whether the URL needs http:// or https://" in result.stderr) == (3, True)


def test_the_key_comes_from_the_environment(serve, monkeypatch):
    server = serve(key=f"Bearer {SECRET}")
    assert KEY_VARIABLE in run(server.url).stderr
    monkeypatch.setenv(KEY_VARIABLE, f"{SECRET}\n")
    assert run(server.url).exit_code == 0
    refused = run(serve(key="another").url)
    assert (refused.exit_code, "bad key Bearer ***" in refused.stderr) == (3, True)


@pytest.mark.parametrize("place", ["environment", "password", "query"])
def test_no_secret_is_shown_even_if_the_server_repeats_it(serve, monkeypatch, caplog, place):
    server = serve(lambda *_: [{"error": f"{server.requests[-1]} {SECRET}"}])
    basic = b64encode(f"me:{SECRET}".encode()).decode()
    url, sent = {
        "environment": (server.url, ("/v1/completions", f"Bearer {SECRET}")),
        "password": (server.url.replace("//", f"//me:{SECRET}@"), ("/v1/completions", f"Basic {basic}")),
        "query": (f"{server.url}?key={SECRET}#model=tiny", (f"/v1/completions?key={SECRET}", None)),
    }[place]
    if place == "environment":
        monkeypatch.setenv(KEY_VARIABLE, SECRET)
    shown = run(url, "--events", "-").output + run(url, "--against", "offline", command="compare").output + caplog.text
    assert server.requests[-1] == sent
    assert "Reproduce" in shown
    assert SECRET not in shown
    assert basic not in shown


@pytest.mark.parametrize("path", ["/v1/models", "/v1/completions"])
def test_redirects_are_not_followed(serve, monkeypatch, path):
    monkeypatch.setenv(KEY_VARIABLE, SECRET)
    elsewhere = serve()
    result = run(serve(pages={path: web.Response(status=307, headers={"Location": elsewhere.url + path})}).url)
    assert (result.exit_code, "redirects" in result.stderr, elsewhere.requests) == (3, True, [])
