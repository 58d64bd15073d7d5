"""An error on its way from a pod to the status."""

import json

import pytest

from arriero.cli import entry, main
from arriero.errors import ModelError, OptionError, Reason, Setting
from arriero.planning.reports import decode_error, decode_plan, encode_error
from arriero_operator.api.wording import in_spec_terms

TOO_LONG = OptionError(Setting("max_total_tokens"), " is high; set ", Setting("backend", "torch"))


@pytest.fixture
def termination_log(tmp_path, monkeypatch):
    monkeypatch.setattr(entry, "_TERMINATION_LOG", tmp_path / "log")
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    (tmp_path / "log").touch()
    return tmp_path / "log"


def worded(error, args=()):
    return in_spec_terms(decode_error(encode_error(error)).parts, args)


def test_settings_are_flags_on_the_command_line_and_fields_in_the_status():
    assert str(TOO_LONG) == "--max-total-tokens is high; set --backend torch"
    assert worded(TOO_LONG) == "limits.maxTotalTokens is high; set spec.backend: torch"
    assert worded(TOO_LONG, ["--max-total-tokens=9"]).startswith("--max-total-tokens is high")
    assert worded(OptionError(Setting("type_k", "q9"))) == "--type-k q9"


def test_a_users_text_that_looks_like_a_setting_stays_as_it_is():
    error = ModelError("org/HF_TOKEN--revision is gated; check ", Setting("HF_TOKEN"), ".")
    assert (
        worded(error) == "org/HF_TOKEN--revision is gated; check the token in model.tokenSecretRef."
    )


@pytest.mark.parametrize("text", ["x", "🦙", '"', "\x01", "a\nb ", "\udc80"])
@pytest.mark.parametrize("repeats", [1, 240, 999, 9000])
def test_any_error_fits_a_termination_message(text, repeats, termination_log):
    entry.write_termination_message(ModelError(text * repeats, reason=Reason.MODEL_NOT_FOUND))
    assert len(termination_log.read_bytes()) < 4096
    assert decode_error(termination_log.read_text()).reason == "ModelNotFound"


def test_older_operators_find_the_sentence_where_they_look(termination_log):
    entry.write_termination_message(TOO_LONG)
    assert termination_log.read_text().rpartition("\n")[2] == str(TOO_LONG)
    assert json.loads(encode_error(TOO_LONG))["error"] == str(TOO_LONG)


def test_an_older_runtimes_report_is_read():
    report = decode_error('{"reason": "TokenRequired", "error": "Set HF_TOKEN."}\n')
    assert (report.reason, in_spec_terms(report.parts)) == ("TokenRequired", "Set HF_TOKEN.")


@pytest.mark.parametrize("message", ["", "Killed", "[]", "7", '{"level": "INFO"}', "[" * 4000])
def test_a_log_is_not_a_report(message):
    assert decode_error(message) is None


def test_a_usage_error_is_reported_too(termination_log):
    with pytest.raises(SystemExit, match="2"):
        main.app(["serve", "--max-model-length=1", "model"])
    assert (
        "No such option: --max-model-length" in decode_error(termination_log.read_text()).parts[0]
    )


@pytest.mark.parametrize("text", ["torch", "{}", "[]"])
def test_a_plan_that_is_not_the_operators_is_refused(text):
    with pytest.raises(OptionError, match="ARRIERO_PLAN"):
        decode_plan(text)
