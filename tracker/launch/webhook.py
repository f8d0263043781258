"""Posts a finding to a webhook, in the format that Slack and its likes accept."""

import html
import json
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

import click

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.errors import TrackerError
from tracker.render import terminal

_LIMIT_S = 10
_PAUSES_S = (0.5, 1.0, 10.0, 30.0)
_BUSY = (429, 502, 503)
_MOST_CHARACTERS = 3000


def payload(finding: Finding, run: Assessment) -> dict[str, Any]:
    head = phrases.printable(f"Run {run.description.name} ({run.run_id})")
    text = f"{head}: {click.unstyle(terminal.finding_text(finding, run.members))}"
    return {
        # Unescaped, a run named `<!channel>` would call everyone.
        "text": html.escape(text[:_MOST_CHARACTERS], quote=False),
        "mrkdwn": False,
        "run_id": run.run_id,
        "finding": {key: value for key, value in finding.to_json().items() if key != "evidence"},
    }


def post(url: str, finding: Finding, run: Assessment) -> None:
    """No error quotes the URL, which is a secret."""
    body = json.dumps(payload(finding, run)).encode()
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        _send(request)
    except urllib.error.HTTPError as error:
        raise TrackerError(f"the server answered {error.code}.") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise TrackerError(f"{getattr(cause, 'strerror', '') or type(cause).__name__}.") from None


def _send(request: urllib.request.Request) -> None:
    """Again only where the server has said that it did not take the post."""
    for pause in (*_PAUSES_S, None):
        try:
            urllib.request.urlopen(request, timeout=_LIMIT_S).close()
            return
        except urllib.error.HTTPError as error:
            error.close()
            if pause is None or error.code not in _BUSY:
                raise
            time.sleep(pause)
