"""Only the holder of the key may use a server, and no web page from elsewhere."""

import pytest
from servers import (
    CHAT,
    chat_body,
    fetch,
)

from mediator_hf import OptionError
from mediator_hf.cli import build_parser
from mediator_hf.serving.api.access import Access


@pytest.mark.parametrize("path", [CHAT, "/metrics"])
def test_other_sites_cannot_use_a_server_on_loopback(client, path):
    port, body = client.base_url.port, chat_body() if path == CHAT else None
    for host in (f"localhost:{port}", f"[::1]:{port}", "LOCALHOST"):
        assert fetch(client, path, body, Host=host, Origin=f"http://{host}")[0] == 200
    for host in ("site.example", f"127.0.0.1.site.example:{port}", "localhost.example", "[", ""):
        assert fetch(client, path, body, Host=host, Origin=f"http://{host}")[0] == 403
    for origin in ("https://site.example", "null", "http://127.0.0.1:1", ""):
        assert fetch(client, path, body, Origin=origin)[0] == 403


@pytest.mark.parametrize(("keys", "statuses"), [(["k"], [401, 401]), ([], [None, 403])])
def test_another_address_has_a_key_or_is_open_to_all_but_web_pages(keys, statuses):
    access = Access.for_address("0.0.0.0", keys, not keys, [])
    host, origin = (b"host", b"server.example"), (b"origin", b"https://site.example")
    refusals = [access.refusal({"path": CHAT, "headers": h}) for h in ([host], [host, origin])]
    assert [refusal and refusal[0] for refusal in refusals] == statuses


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("app: {key: hidden, experts: [a}", "line 1: this is not valid YAML"),
        ("- hidden", "must map each client's name"),
        ("app: {key: hidden}", "app needs a `key` and a list of `experts`"),
        ("app: {key: hidden, experts: math}", "app needs"),
        ("app: {key: hidden, experts: []}", "app needs"),
        ("app: {key: , experts: [a]}", "is empty"),
        ("app: {key: main, experts: [a]}", "has the main key"),
        ("{a: {key: hidden, experts: [a]}, b: {key: hidden, experts: [b]}}", "b has .* another"),
    ],
)
def test_a_bad_file_of_keys_is_refused_without_showing_one(tmp_path, content, message):
    (tmp_path / "keys.yaml").write_text(content)
    with pytest.raises(OptionError, match=message) as caught:
        Access.for_address("localhost", ["main"], False, [], tmp_path / "keys.yaml")
    assert "hidden" not in str(caught.value)


def test_the_default_address_is_loopback():
    assert build_parser().parse_args(["serve", "merged"]).host == "127.0.0.1"
