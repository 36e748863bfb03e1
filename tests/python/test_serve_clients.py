"""`switchglu serve` and the clients that stall, hang up, or are other sites' pages."""

import json
import socket
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

import texts
from servers import COMPLETIONS, PATIENCE, read, serving
from texts import QWEN

ENDLESS = 2**19
SHORT = {"prompt": "Hi", "max_tokens": 1}
PAGE = "https://chat.example"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has one place."""
    folder = texts.with_context(tmp_path_factory.mktemp("private") / "tiny", ENDLESS)
    limits = ["--cache-tokens", ENDLESS, "--max-sequences", 1, "--max-queue", 0]
    sites = ["--allow-origin", f"{PAGE.upper()}:443/", "--allow-host", "llm.example:80"]
    with serving(folder, *limits, *sites, "--client-timeout", 2) as server:
        yield server


def endless(stream):
    body = {"prompt": "Hi", "max_tokens": -1, "ignore_eos": True, "stream": stream}
    return json.dumps(body).encode()


@contextmanager
def headers_sent(server, length):
    with closing(socket.socket()) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(PATIENCE)
        client.connect(("127.0.0.1", server.port))
        lines = [f"POST {COMPLETIONS} HTTP/1.1", "Host: localhost", f"Content-Length: {length}"]
        client.sendall("\r\n".join([*lines, "", ""]).encode())
        yield client


@pytest.mark.parametrize("stream", [True, False])
def test_client_that_hangs_up_after_a_late_body_frees_its_slot(server, stream):
    for _ in range(3):
        with headers_sent(server, len(endless(stream))) as client:
            time.sleep(0.1)
            client.sendall(endless(stream))
        time.sleep(0.1)
        server.wait_for(running=0, waiting=0, open=0)
    assert server.ask(COMPLETIONS, SHORT)[0] == 200


def test_client_that_never_reads_is_dropped(server):
    with headers_sent(server, len(endless(True))) as client:
        client.sendall(endless(True))
        server.wait_for(running=1)
        assert server.ask(COMPLETIONS, SHORT)[0] == 429
        server.wait_for(running=0, open=0)
        assert server.ask(COMPLETIONS, SHORT)[0] == 200


def test_stalled_uploads_hold_no_place_and_time_out(server):
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(server.send(COMPLETIONS, b"{", headers={"Content-Length": 9}))
            for _ in range(160)
        ]
        assert server.ask(COMPLETIONS, SHORT)[0] == 200
        assert {read(connection)[0] for connection in stalled} == {408}


def test_uploads_share_the_memory_of_one_body_for_each_place(server):
    part = b" " * (5 << 20)
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(server.send(COMPLETIONS, part, headers={"Content-Length": 6 << 20}))
            for _ in range(2)
        ]
        assert sorted(read(connection)[0] for connection in uploads) == [408, 429]
    assert server.ask(COMPLETIONS, json.dumps(SHORT).encode() + part)[0] == 200


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Origin", "https://other.example", 403),
        ("Origin", "null", 403),
        ("Origin", "http://localhost.other.example", 403),
        ("Origin", "http://chat.example", 403),
        ("Origin", "http://[", 403),
        ("Origin", PAGE, 200),
        ("Origin", "http://localhost:5173", 200),
        ("Host", "other.example:8000", 403),
        ("Host", "127.0.0.1.other.example", 403),
        ("Host", "0.0.0.0:8000", 403),
        ("Host", "LLM.example:8000", 200),
        ("Host", "localhost:8000", 200),
        ("Host", "[::1]:8000", 200),
    ],
)
def test_foreign_sites_are_refused(server, header, value, status):
    for path, body in [("/v1/models", None), ("/health", None), (COMPLETIONS, SHORT)]:
        assert server.ask(path, body, headers={header: value})[0] == status


def cors(server, method, origin, **headers):
    with server.connect() as connection:
        body = json.dumps(SHORT | {"stream": True}) if method == "POST" else None
        connection.request(method, COMPLETIONS, body, {"Origin": origin, **headers})
        response = connection.getresponse()
        response.read()
        return response.status, response.getheader("Access-Control-Allow-Origin")


def test_only_an_allowed_origin_gets_cors_headers(server):
    assert cors(server, "OPTIONS", PAGE) == (204, PAGE)
    assert cors(server, "POST", PAGE) == (200, PAGE)
    assert cors(server, "POST", "http://localhost:5173") == (200, None)
    assert cors(server, "OPTIONS", "https://other.example") == (403, None)


def test_key_takes_the_place_of_those_checks():
    with serving(QWEN, "--api-key", "k", "--allow-origin", "*") as server:
        assert cors(server, "OPTIONS", PAGE) == (204, PAGE)
        assert cors(server, "POST", PAGE) == (401, PAGE)
        assert cors(server, "POST", PAGE, Authorization="Bearer k", Host="a.example") == (200, PAGE)


def test_model_is_named_without_its_path(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.ask(COMPLETIONS, SHORT)[1]["model"] == "tiny"
