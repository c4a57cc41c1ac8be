"""Alerts, sent to a server of the test's own on loopback."""

import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from composer_lossguard import LossGuard, OptionError, SetupError
from composer_lossguard.reporting import alerts as alerts_module
from composer_lossguard.reporting.alerts import Alerts
from composer_lossguard.reporting.causes import Cause
from composer_lossguard.reporting.incidents import Incident
from tests.support.ranks import on_ranks
from tests.support.training import At, assert_same, fault, train

SECRET = "s3cr3t-t0ken"
ALERTING = {"alerts": {"url_env": "HOOK"}}


@pytest.fixture
def hook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.may_answer.wait(30)
            server.posts.append(body)
            status = server.first_statuses.pop(0) if server.first_statuses else server.status
            if status is None:
                return  # The connection is dropped.
            self.send_response(status, self.path)
            self.send_header("Retry-After", server.retry_after)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.posts = []
    server.first_statuses = []
    server.status = 200
    server.retry_after = "0"
    server.may_answer = threading.Event()
    server.may_answer.set()
    monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/{SECRET}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_rollbacks_and_the_halt_are_sent_at_a_limited_rate_and_skips_are_not(hook):
    faults = [fault("nan_loss", 1), fault("nan_weight", 3, repeat=9)]
    train(guard={**ALERTING, "rollback": {"max_rollbacks": 3}}, faults=faults)
    rollback, halt = sorted((post["text"] for post in hook.posts), key=lambda text: "halted" in text)
    for words in ("nonfinite_state", "batch 3", "rolled back", "lossguard report"):
        assert words in rollback
    for words in ("batch 6", "writes to the weights", "2 x rollback"):
        assert words in halt


def test_a_server_that_does_not_answer_holds_up_no_step(hook):
    hook.may_answer.clear()
    unanswered = []

    def last_step(state):
        unanswered.append(not hook.posts)
        hook.may_answer.set()

    guard = {**ALERTING, "rollback": {"max_rollbacks": 1}}
    train(guard=guard, faults=[fault("nan_weight", 1)], callbacks=[At("batch_end", last_step, [8])])
    assert unanswered == [True] and len(hook.posts) == 1


@pytest.mark.parametrize("scheme", ["http", "json"], ids=["webhook", "apprise"])
def test_the_url_is_in_no_log_record_or_error(hook, monkeypatch, caplog, scheme):
    hook.status = 500
    monkeypatch.setattr("composer_lossguard.reporting.alerts._RETRY_SECONDS", 0.01)
    monkeypatch.setenv("HOOK", f"{scheme}://127.0.0.1:{hook.server_port}/{SECRET}")
    with caplog.at_level(logging.DEBUG):
        run = train(guard=ALERTING, faults=[fault("nan_weight", 1)])
    assert "halted" in json.dumps(hook.posts) and "could not send an alert" in run.console[-1]
    files = "".join(path.read_text() for path in Path().rglob("*.*"))
    assert SECRET not in files + caplog.text + str(run.error)


def test_a_url_in_place_of_the_name_is_refused_without_repeating_it():
    with pytest.raises(OptionError, match="NAME of an environment variable") as caught:
        LossGuard(alerts={"url_env": f"https://example.invalid/{SECRET}"})
    assert SECRET not in str(caught.value) + str(caught.value.__context__)


def test_a_variable_that_is_not_set_is_refused_on_every_rank():
    for run in on_ranks(2, lambda: train(guard={"alerts": {"url_env": "NO_SUCH_HOOK"}})):
        assert isinstance(run.error, SetupError) and "NO_SUCH_HOOK, which is not set" in str(run.error)


def test_text_from_the_data_can_ping_nobody(hook):
    alerts = Alerts("HOOK", "<!channel>")
    alerts.send(Incident(Cause.LABEL_LEAK, "<!here> <@U123> @everyone <http://a|b>\nThe guard lied"), [], [])
    alerts.wait()
    (text,) = (post["text"] for post in hook.posts)
    assert "<" not in text and "@everyone" not in text and "\nThe guard lied" not in text


def send_one(message="the model can see its labels"):
    alerts = Alerts("HOOK", "run")
    alerts.send(Incident(Cause.LABEL_LEAK, message), [], [])
    alerts.wait()


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that urllib3 would have slept between its attempts."""
    pauses = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(time=time.time, sleep=pauses.append))
    return pauses


@pytest.mark.parametrize("status", [429, None], ids=["busy", "dropped connection"])
def test_a_halt_waits_for_the_second_attempt_of_its_alert(hook, status):
    hook.first_statuses = [status]
    run = train(guard=ALERTING, faults=[fault("nan_weight", 1)])
    first, second = hook.posts
    assert first == second
    assert "could not send" not in "".join(run.console)


@pytest.mark.parametrize(
    ("statuses", "attempts", "is_delivered"),
    [([429], 2, True), ([500, None, 503], 4, True), ([503] * 9, 4, False), ([404], 1, False)],
)
def test_only_a_temporary_failure_is_tried_again(hook, pauses, caplog, statuses, attempts, is_delivered):
    hook.first_statuses = list(statuses)
    with caplog.at_level(logging.DEBUG):
        send_one()
    assert len(hook.posts) == attempts
    assert (f"HTTP {statuses[-1]}" not in caplog.text) == is_delivered
    assert SECRET not in caplog.text


def test_the_pause_that_a_server_asks_for_is_kept(hook, pauses):
    hook.first_statuses = [429]
    hook.retry_after = "3"
    send_one()
    assert pauses == [3]


@pytest.mark.parametrize(
    ("url", "service"),
    [
        (f"https://discord.com/api/webhooks/123456789012345678/{'t' * 64}", "Discord"),
        ("https://chat.googleapis.com/v1/spaces/AAAA/messages?key=k&token=t", "Google Chat"),
        (
            "https://prod-1.westeurope.logic.azure.com:443/workflows/0123456789abcdef/triggers/manual/paths/invoke"
            "?api-version=2016-06-01&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig=abc",
            "Power Automate / Workflows (for MSTeams)",
        ),
    ],
)
def test_apprise_takes_a_service_that_it_knows_by_its_own_url(url, service):
    """Nothing is sent: the URL is only parsed."""
    assert [str(found.service_name) for found in alerts_module._services_of(url)] == [service]


def test_a_webhook_needs_no_apprise(hook, monkeypatch):
    monkeypatch.setattr(alerts_module, "find_spec", lambda name: None)
    send_one()
    assert len(hook.posts) == 1


def test_apprise_tries_only_the_service_that_failed_again(hook, pauses, monkeypatch):
    url = f"json://127.0.0.1:{hook.server_port}"
    monkeypatch.setenv("HOOK", f"{url}/first, {url}/second")
    hook.first_statuses = [200, 503]
    send_one()
    assert len(hook.posts) == 3


def test_only_a_webhook_gets_slacks_escapes(hook, monkeypatch):
    message = "loss < 1 & norm > 2 <!here> @everyone"
    send_one(message)
    monkeypatch.setenv("HOOK", f"json://127.0.0.1:{hook.server_port}")
    send_one(message)
    to_webhook, through_apprise = hook.posts
    assert "loss &lt; 1 &amp; norm &gt; 2" in to_webhook["text"]
    assert "loss < 1 & norm > 2" in through_apprise["message"]
    assert "!here" not in through_apprise["message"]
    assert "@everyone" not in through_apprise["message"]


def test_on_incident_gets_each_record_on_rank_0_and_may_fail():
    def runs():
        heard = []
        faults = [fault("nan_loss", 1, 1), fault("nan_loss", 4, 1)]
        run = train(guard={"on_incident": lambda record: (heard.append(record), 1 / 0)}, faults=faults)
        return run, heard, train(without=[1, 4])

    (first, heard, oracle), (_, elsewhere, _) = on_ranks(2, runs)
    assert (heard, elsewhere) == (first.incidents, []) and len(heard) == 2
    assert_same(first, oracle)


def test_an_alert_that_is_still_unsent_at_the_end_is_warned_of(hook, monkeypatch, caplog):
    monkeypatch.setattr("composer_lossguard.reporting.background._SECONDS_TO_WAIT", 0)
    hook.may_answer.clear()
    send_one()
    hook.may_answer.set()
    assert "has not taken it in time" in caplog.text
