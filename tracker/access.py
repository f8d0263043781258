"""Who may open the dashboard: anyone on this machine, or whoever knows its password."""

import ipaddress
import os

from tracker.errors import UsageError

PASSWORD = "TRACKER_DASHBOARD_PASSWORD"  # not an option, which `ps` would show to everyone
_SHORTEST = 12


def password() -> bytes | None:
    text = os.environ.get(PASSWORD)
    if text and len(text) < _SHORTEST:
        raise UsageError(f"{PASSWORD} needs at least {_SHORTEST} characters.")
    return os.fsencode(text) if text else None


def is_loopback(address: str | None) -> bool:
    try:
        return address == "localhost" or ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False
