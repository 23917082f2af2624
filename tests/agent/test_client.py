"""The HTTP client of the commands and the sidecar."""

import base64
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwatch_agent.client import Client
from stallwatch_agent.errors import ServerError
from tests.support.receivers import Inbox

LOGIN = f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_it_compresses_a_large_body_and_notes_the_pause_that_is_asked_for():
    with Inbox() as server:
        server.answer = lambda post: (200, {"Poll-After": 7}, "ok")
        client = Client(server.url, "token")
        assert client.ask("POST", "route", bytes, ["x" * 20000]) == b"ok"
    (post,) = server.taken
    assert json.loads(gzip.decompress(post.body)) == ["x" * 20000]
    assert (post.headers["authorization"], client.poll_after_s) == ("Bearer token", 7)


def test_a_redirect_does_not_carry_the_token_elsewhere():
    with Inbox() as server, Inbox() as elsewhere:
        server.answer = lambda post: (307, {"Location": elsewhere.url}, "")
        with pytest.raises(ServerError, match="answered 307"):
            Client(server.url, "token").claim("job")
    assert not elsewhere.attempts


def converse(listener, *answers_by_connection):
    """Answer that many requests on each connection, close it, and return the requests' heads."""
    heads = []
    listener.settimeout(60)
    for answers in answers_by_connection:
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            for answer in answers:
                heads.append(b"".join(iter(stream.readline, b"\r\n")).decode())
                connection.sendall(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % answer)
    return heads


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def test_it_keeps_its_connection_and_replaces_one_that_the_server_has_closed(listener):
    client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", keeps_connection=True)
    with ThreadPoolExecutor() as pool:
        heads = pool.submit(converse, listener, [b"200 OK"] * 2, [b"200 OK\r\nConnection: close"])
        for route in "abc":
            client.send("GET", route, bytes, None)
    assert [head.split()[1] for head in heads.result()] == [f"/api/v1/{route}" for route in "abc"]


@pytest.mark.parametrize(
    ("scheme", "request_line"),
    [("http", "GET http://127.0.0.1:9/api/v1/jobs "), ("https", "CONNECT 127.0.0.1:9 ")],
)
def test_a_proxy_is_asked_with_its_login(listener, scheme, request_line):
    proxy = f"http://me:p%40ss@127.0.0.1:{listener.getsockname()[1]}"
    with ThreadPoolExecutor() as pool, pytest.raises(ServerError, match="403"):
        heads = pool.submit(converse, listener, [b"403 Forbidden"])
        Client(f"{scheme}://127.0.0.1:9", "token", proxy=proxy).ask("GET", "jobs", bytes)
    (head,) = heads.result()
    assert head.startswith(request_line)
    assert f"Proxy-Authorization: {LOGIN}" in head
    assert ("token" in head) == (scheme == "http")
