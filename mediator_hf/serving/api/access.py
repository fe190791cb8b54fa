"""Decide who may use the server: holders of its key, and no web page from elsewhere."""

import hmac
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mediator_hf.runtime.errors import OptionError
from mediator_hf.validation import user_path

from .errors import RequestError
from .keys import LimitedKey, is_key, read_keys

API_KEY_VARIABLE = "MEDIATOR_API_KEY"
KEYLESS_PATHS, KEYLESS_FOLDER = ("/", "/health", "/ping"), "/playground/static/"
# A key that is limited to some experts can use only the paths in these.
CLIENT_FOLDERS = ("/v1/", "/playground/", "/load_model")


def _is_loopback_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_loopback(host: str) -> bool:
    """Return whether only this machine can reach a server that listens on `host`."""
    try:
        # An empty host means every address.
        addresses = socket.getaddrinfo(host, None) if host else []
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host}: {error}") from error
    return bool(addresses) and all(_is_loopback_address(str(found[4][0])) for found in addresses)


def _host_name(authority: str) -> str:
    """Return the name in `name:port` or in a URL, in lower case, or "" if it is malformed."""
    try:
        return urlsplit(authority if "://" in authority else f"//{authority}").hostname or ""
    except ValueError:
        return ""


@dataclass(frozen=True)
class Access:
    """The rules that every request is held to.

    Attributes:
        keys: The main keys. If there are any, a request must send one of these or of `limited`.
        loopback: True if the server listens on loopback. A page can point its domain there, so
            `Host` must then name this machine or one of `allowed_hosts`.
        allowed_hosts: Further names that `Host` and `Origin` may have.
        address: What the server listens on, which `Host` may name too.
        limited: The keys that may use only some experts, and cannot operate the server.
        keys_file: Where those are read from, if anywhere.
    """

    keys: tuple[str, ...] = ()
    loopback: bool = True
    allowed_hosts: tuple[str, ...] = ()
    address: str = "localhost"
    limited: tuple[LimitedKey, ...] = ()
    keys_file: Path | None = None

    @classmethod
    def for_address(
        cls,
        host: str,
        keys: Sequence[str],
        no_api_key: bool,
        allowed_hosts: Sequence[str],
        keys_file: str | Path | None = None,
    ) -> "Access":
        """Return the rules for a server on `host`. Refuse to leave it open by accident."""
        if not all(map(is_key, keys)):
            raise OptionError("the API key is empty, or has white space at one end")
        if keys and no_api_key:
            raise OptionError("--no-api-key was given, and so was an API key; drop one of them")
        if keys_file is not None and not keys:
            raise OptionError(f"--keys needs a main key too; set ${API_KEY_VARIABLE} or --api-key")
        if isinstance(allowed_hosts, str) or not all(map(_host_name, allowed_hosts)):
            raise OptionError(f"allowed_hosts is a list of host names; got {allowed_hosts!r}")
        if not (loopback := is_loopback(host)) and not keys and not no_api_key:
            raise OptionError(
                f"other machines can reach {host or 'every address'}, so set ${API_KEY_VARIABLE} "
                "or --api-key. To let anyone use the server, pass --no-api-key."
            )
        hosts = tuple(map(_host_name, allowed_hosts))
        file = None if keys_file is None else user_path(keys_file).absolute()
        return cls(tuple(keys), loopback, hosts, host.lower(), keys_file=file).with_keys_read()

    def with_keys_read(self) -> "Access":
        """Return the rules with the limited keys that their file holds now."""
        if self.keys_file is None:
            return self
        return replace(self, limited=read_keys(self.keys_file, self.keys))

    def refusal(self, scope: Mapping[str, Any]) -> tuple[int, str] | None:
        """Return the status and the message with which a request is refused, if it is."""
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        host, origin = headers.get(b"host"), headers.get(b"origin")
        advice = "To allow it, start the server with --allow-host and its name."
        if self.loopback and host is not None and not self._is_known(_host_name(host)):
            return 403, f"The Host header does not name this machine. {advice}"
        # Elsewhere a key is guard enough, and a proxy may have changed the Host header.
        watched = self.loopback or not self.keys
        if watched and origin is not None and not self._is_allowed_origin(origin, host):
            return 403, f"The Origin header names another site. {advice}"
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_keyless = path in KEYLESS_PATHS or path.startswith(KEYLESS_FOLDER)
        if not self.keys or is_keyless or any(_sends(scope, key) for key in self.keys):
            return None
        if self._limited_key(scope) is None:
            return 401, "Send the API key as `Authorization: Bearer KEY`."
        return None if path.startswith(CLIENT_FOLDERS) else (403, "This needs the main key.")

    def caller(self, scope: Mapping[str, Any]) -> LimitedKey | None:
        """Return a request's limited key, or None if it may use every expert.

        A reload may have withdrawn its key since it was let in. It is then refused here, since it
        would otherwise pass for a request with no limit.
        """
        if refused := self.refusal(scope):
            status, message = refused
            raise RequestError(message, None, status=status)
        return self._limited_key(scope)

    def _limited_key(self, scope: Mapping[str, Any]) -> LimitedKey | None:
        """Return the limited key that a request has sent, if it has."""
        return next((entry for entry in self.limited if _sends(scope, entry.key)), None)

    def _is_known(self, name: str) -> bool:
        known = ("localhost", self.address, *self.allowed_hosts)
        return name in known or _is_loopback_address(name)

    def _is_allowed_origin(self, origin: str, host: str | None) -> bool:
        """Return whether `origin` is this server itself, or one of `allowed_hosts`."""
        if origin.lower().partition("://")[2] == (host or "?").lower():
            return True
        return "://" in origin and _host_name(origin) in self.allowed_hosts


def _sends(scope: Mapping[str, Any], key: str) -> bool:
    scheme, _, sent = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(sent, key.encode())
