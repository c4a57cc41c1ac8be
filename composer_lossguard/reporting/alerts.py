"""Tells a person who is not watching. The URL is a secret, so no text here ever holds it, or an error that might."""

import json
import logging
import os
import re
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from contextlib import ExitStack
from importlib.util import find_spec

from composer_lossguard.reporting.causes import Action
from composer_lossguard.reporting.incidents import Incident
from composer_lossguard.utils.text import printable, say

_TIMEOUT = 10
# Alerts of one kind are sent at most this often. A halt is always sent.
_SECONDS_BETWEEN = 300
_MAX_LINE = 900


def problem_with(url_env: str) -> str | None:
    url = os.environ.get(url_env, "").strip()
    if not re.match(r"\w+://\S", url):
        return (
            f"alerts.url_env names the environment variable {url_env}, which {'holds no URL' if url else 'is not set'}"
        )
    if not _is_plain(url) and find_spec("apprise") is None:
        return f"the URL in {url_env} is not http or https, so it needs composer-lossguard's `alerts` extra"
    return None


def _is_plain(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _without_mentions(text: str) -> str:
    """Slack reads <...> as a mention or a link, and other services read @name."""
    return (
        printable(text, _MAX_LINE)
        .replace("@", "@\u200b")
        .replace("&", "&amp;")
        .replace("<", "&lt;")
        .replace(">", "&gt;")
    )


class Alerts:
    """Sends incidents to a webhook or to Apprise, without holding up a step."""

    def __init__(self, url_env: str, run_name: str) -> None:
        self._url_env, self._run_name = url_env, run_name
        self._sent_at: dict[str, float] = {}
        self._held_back: Counter[str] = Counter()
        self._senders: list[threading.Thread] = []
        self._has_warned = False

    def send(self, incident: Incident, advice: list[str], footer: list[str]) -> None:
        action, now = incident.action, time.monotonic()
        kind = "rollback" if action is Action.ROLLBACK else incident.cause.value
        if action is not Action.HALT and now < self._sent_at.get(kind, -_SECONDS_BETWEEN) + _SECONDS_BETWEEN:
            self._held_back[kind] += 1
            return
        self._sent_at[kind] = now
        message = incident.message if incident.advice else " ".join([incident.message, *advice[:1]])
        self._post([f"lossguard, run {self._run_name}: {incident.cause}", message, *footer])

    def _post(self, lines: list[str]) -> None:
        if self._held_back:
            lines.append("Not sent, to limit the rate: " + ", ".join(f"{n} x {x}" for x, n in self._held_back.items()))
            self._held_back.clear()
        sender = threading.Thread(
            target=self._send, args=["\n".join(map(_without_mentions, lines))], name="lossguard alert", daemon=True
        )
        self._senders = [*(other for other in self._senders if other.is_alive()), sender]
        sender.start()

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for sender in self._senders:
            sender.join(max(0, deadline - time.monotonic()))

    def _send(self, text: str) -> None:
        url = os.environ.get(self._url_env, "").strip()
        try:
            (_to_webhook if _is_plain(url) else _through_apprise)(url, text)
        except Exception as error:
            why = f"HTTP {error.code}" if isinstance(error, urllib.error.HTTPError) else type(error).__name__
            if not self._has_warned:
                say(f"could not send an alert to the URL in {self._url_env} ({why}). Training goes on")
            self._has_warned = True


def _to_webhook(url: str, text: str) -> None:
    body = json.dumps({"text": text, "mrkdwn": False, "unfurl_links": False}).encode()
    urllib.request.urlopen(
        urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=_TIMEOUT
    ).close()


def _through_apprise(url: str, text: str) -> None:
    import apprise

    def silence(record: logging.LogRecord) -> bool:
        return False

    with ExitStack() as while_sending:
        for log in map(logging.getLogger, ("apprise", "urllib3.connectionpool")):  # both log the URL
            log.addFilter(silence)
            while_sending.callback(log.removeFilter, silence)
        if not apprise.Apprise(url).notify(text):
            raise ConnectionError
