"""Starts Streamlit on the dashboard, for `tracker dashboard`."""

import errno
import ipaddress
import socket
import threading
import time
from importlib import resources

import click

from tracker.dashboard import auth
from tracker.errors import UsageError

_LOOPBACK = "127.0.0.1"


def serve(host: str, port: int) -> None:
    host, has_login = _ip_address(host), auth.password() is not None
    if not (has_login or ipaddress.ip_address(host).is_loopback):
        raise UsageError(
            f"other machines can reach {host}, so the dashboard needs a login: set "
            f"{auth.PASSWORD}, or leave out --host and forward the port with ssh."
        )
    _check_free(host, port)
    from streamlit.web import cli

    threading.Thread(target=_announce, args=[host], daemon=True).start()
    # As flags, these outrank the user's own Streamlit settings.
    flags = [
        ("server.address", host),
        ("server.port", port),
        ("server.headless", "true"),
        ("server.baseUrlPath", ""),
        ("browser.gatherUsageStats", "false"),
        ("logger.hideWelcomeMessage", "true"),
        ("logger.level", "warning"),
    ]
    if has_login:  # which keeps out a foreign page, whatever name this machine is reached by
        flags.append(("server.allowedHosts", "*"))
    elif host != _LOOPBACK:
        flags += [("server.allowedHosts", name) for name in ("localhost", host)]
    app = resources.files("tracker.dashboard") / "app.py"
    cli.main(["run", str(app), *(f"--{name}={value}" for name, value in flags)])


def _check_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise UsageError(f"{host} is not an address of this machine.") from error
        why = "is taken" if error.errno == errno.EADDRINUSE else "may not be used"
        raise UsageError(f"port {port} {why}; choose another with --port.") from error


def _ip_address(host: str) -> str:
    try:
        return _LOOPBACK if host == "localhost" else str(ipaddress.ip_address(host))
    except ValueError:
        raise UsageError(f"--host takes an IP address, such as 0.0.0.0, not {host!r}.") from None


def _announce(host: str) -> None:
    """Prints the URL once the server answers, since port 0 is known only then."""
    from streamlit import config, runtime

    own = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)
    shown = socket.gethostname() if own != host else f"[{host}]" if ":" in host else host
    while True:
        time.sleep(0.1)
        bound = config.get_option("server.port") if runtime.exists() else 0
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            if bound and probe.connect_ex((own, bound)) == 0:
                click.echo(f"Dashboard: http://{shown}:{bound}")
                return
