"""Telling this machine's addresses from others'."""

import contextlib
import ipaddress
import urllib.request
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def may_use_proxy(url: str) -> bool:
    """Not for this machine, because a proxy would connect to its own. A server on 0.0.0.0 announces that address."""
    host = urlsplit(url).hostname or ""
    return not is_loopback(host) and host not in ("0.0.0.0", "::")


def opener_for(url: str) -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(urllib.request.ProxyHandler(None if may_use_proxy(url) else {}))
