"""Delivers a message to a chat, a mailbox or a web server. No error quotes the URL, a secret."""

import html
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import apprise
import requests
import urllib3
from apprise.plugins.email import NotifyEmail

from tracker.errors import TrackerError, UsageError

_RETRIES, _RETRY_PAUSE_S = 10, 4.0
_TIMEOUT_S = 10
_BUSY = (429, 502, 503)  # only these say that the server did not take the post
_MAX_CHARACTERS = 3000
_TYPES = {"error": "failure", "warning": "warning", "info": "info", "success": "success"}
# What Discord, Teams and Mattermost take for a call to people, even in plain text.
_MENTION = re.compile(r"@|<(?=at\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Message:
    title: str
    text: str
    level: str  # a severity, or "success"
    fields: dict[str, Any] = field(default_factory=dict)  # for a program to read


Send = Callable[[Message], None]


def destination(url: str, retries: int = _RETRIES) -> tuple[str, Send]:
    """The service's name, and a function that returns once it has taken a message."""
    asset = apprise.AppriseAsset(
        app_id="tracker",
        app_desc="tracker",
        app_url="",
        image_url_mask="",  # or each reader's client would fetch an icon from the web
        image_url_logo="",
        http_redirects=False,  # most turn a post into a GET, whose success would hide the loss
        service_timeout=0,  # or it sends from a thread of its own, for which an exit would wait
        default_service_retry=retries,
        default_service_wait=_RETRY_PAUSE_S,
    )
    settings = apprise.plugins.url_to_dict(url)
    if settings and settings["schema"] == "discord":
        # Discord reads even plain text as Markdown, and only under this format is it escaped.
        settings.setdefault("format", "markdown")
    if settings and (
        service := apprise.Apprise.instantiate({"overflow": "truncate"} | settings, asset=asset)
    ):
        return str(service.service_name), lambda message: _notify(service, message)
    try:
        address = urllib3.util.parse_url(url)
    except ValueError:
        address = urllib3.util.Url()
    if address.scheme in ("http", "https") and address.host and address.port != 0:
        return "the webhook", lambda message: _post(url, message, retries)
    raise UsageError(
        "an address to notify must be a webhook's https:// URL, or one of Apprise's such as "
        "mailtos://USER:PASSWORD@HOST?to=ADDRESS."
    )


def _notify(service: apprise.NotifyBase, message: Message) -> None:
    # Apprise escapes a body for each service, but hands a title to Teams as Markdown.
    has_subject = isinstance(service, NotifyEmail)
    text = message.text if has_subject else f"{message.title}\n{message.text}"
    result = apprise.Apprise(service).notify(
        text if has_subject else _MENTION.sub("\\g<0>\N{ZERO WIDTH SPACE}", text),
        " ".join(message.title.split()) if has_subject else "",
        _TYPES[message.level],
        body_format=apprise.NotifyFormat.TEXT,
    )
    if not result:
        # Read to its end: a half-read log keeps its lock, and hangs the thread that collects it.
        reasons = [entry.message for one in result for entry in one.logs()]
        raise TrackerError(reasons[0] if reasons else "it gave no reason.")


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Servers also give fractions of a second, for which urllib3 would give up."""
        if re.fullmatch(r"\d+\.\d+", retry_after):
            retry_after = str(math.ceil(float(retry_after)))
        return super().parse_retry_after(retry_after)


def _post(url: str, message: Message, retries: int) -> None:
    """As JSON, of which Slack's likes show `text`."""
    text = f"{message.title}\n{message.text}"[:_MAX_CHARACTERS]
    # Unescaped, a run named `<!channel>` would call everyone.
    payload = {"text": html.escape(text, quote=False), "mrkdwn": False, **message.fields}
    retry = _Retry(
        retries,
        read=False,
        other=0,
        allowed_methods=None,
        status_forcelist=_BUSY,
        backoff_factor=0.25,
        backoff_max=2 * _RETRY_PAUSE_S,
        raise_on_status=False,
    )
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        try:
            answer = session.post(url, json=payload, timeout=_TIMEOUT_S)
        except (requests.RequestException, ValueError) as error:
            raise TrackerError(
                f"the server could not be reached ({type(error).__name__})."
            ) from None
    if not answer.ok:
        raise TrackerError(f"the server answered {answer.status_code}.")
    if answer.request.method != "POST":
        status = answer.history[-1].status_code
        raise TrackerError(f"the server redirected the post ({status}), and may not have taken it.")
