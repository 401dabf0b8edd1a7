"""URLs, models, keys, and servers that cannot be used."""

import asyncio
import errno
import html
import json
import re
import socket
import ssl
import subprocess
import sys
from base64 import b64encode
from urllib.parse import quote_plus

import pytest
from aiohttp import ClientOSError, ClientSession, web
from click.testing import CliRunner

from harness.cli import cli
from harness.targets.http.endpoint import KEY_VARIABLE, parse_endpoint
from tests.builders import aggregated
from tests.integration.http.server import honest, text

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


@pytest.mark.parametrize(
    "spell",
    [json.dumps, repr, quote_plus, html.escape, lambda key: json.dumps(key).replace("/", "\\/"), lambda key: key[:9]],
)
def test_a_secret_is_hidden_however_the_server_spells_it(monkeypatch, spell):
    key = 'Zq/7x+Zq"7x<Zq\\7x'
    monkeypatch.setenv(KEY_VARIABLE, key)
    said = parse_endpoint("http://host").quoted(f"bad key {spell(key)} given")
    assert re.fullmatch(r"bad key ['\"]?\*\*\*['\"]? given", said)


@pytest.mark.parametrize("url", ["http://host?v=1&key=Zq7x", "http://host?Zq7x&v=1", "http://Zq7x:unused@host"])
def test_any_value_of_the_url_may_be_the_secret(url):
    assert parse_endpoint(url).quoted("1 bad key: Zq7x") == "1 bad key: ***"


def test_a_secret_in_a_chunk_is_hidden(serve, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, SECRET)
    shown = run(serve(lambda *_: [text(), text(id=SECRET)]).url, "--events", "-").output
    assert ("completion *** came" in shown, SECRET in shown) == (True, False)


def test_sglang_gives_its_version_in_server_info(serve):
    shown = run(serve(pages={"/server_info": {"version": "1.0.1"}}).url, "--events", "-").stdout
    assert json.loads(shown.splitlines()[0])["target_version"] == "1.0.1"


@pytest.mark.parametrize(("hard", "status", "words"), [(512, 0, "100 of 100 completed"), (64, 3, "64 open files")])
def test_the_limit_on_open_files_is_raised_or_named(serve, hard, status, words):
    everyone = asyncio.Barrier(100)
    server = serve(lambda body, cached: [everyone.wait(), *honest(body, cached)])
    limited = ["sh", "-c", f'ulimit -Sn 64; ulimit -Hn {hard}; exec "$@"', "sh", sys.executable, "-m", "harness"]
    spec = json.dumps(aggregated([(0, 4, 1)] * 100))
    result = subprocess.run(
        [*limited, "replay", "-", "--target", server.url], input=spec, capture_output=True, text=True
    )
    assert (result.returncode, words in result.stdout + result.stderr) == (status, True)


@pytest.mark.parametrize(("code", "words"), [(errno.EADDRNOTAVAIL, "no free local port"), (errno.ENOBUFS, "memory")])
def test_what_our_host_lacks_is_not_the_servers_failure(serve, monkeypatch, code, words):
    def post(*_, **__):
        raise ClientOSError(code, "")

    monkeypatch.setattr(ClientSession, "post", post)
    result = run(serve().url)
    assert (result.exit_code, words in result.stderr, "no fault of the server" in result.stderr) == (3, True, True)


@pytest.mark.parametrize("path", ["/v1/models", "/v1/completions"])
def test_redirects_are_not_followed(serve, monkeypatch, path):
    monkeypatch.setenv(KEY_VARIABLE, SECRET)
    elsewhere = serve()
    result = run(serve(pages={path: web.Response(status=307, headers={"Location": elsewhere.url + path})}).url)
    assert (result.exit_code, "redirects" in result.stderr, elsewhere.requests) == (3, True, [])
