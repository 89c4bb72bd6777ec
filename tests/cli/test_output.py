"""Tables, progress and live reports."""

import io
import sys

import pytest

from feedline.cli import output

MARKUP = "[bold]a[/bold] [/] :smile: {b} \\[c]"


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"TERM": "xterm", "COLUMNS": "80", "LINES": "10"}.items():
        monkeypatch.setenv(name, value)
    return TerminalStream()


def test_table_aligns_columns_by_display_width():
    rows = [("name", "  1.5", "x"), ("日本語", "", "y"), ("", "12345", "")]
    assert output.format_table(rows, "  ") == [
        "  name      1.5  x",
        "  日本語         y",
        "          12345",
    ]
    assert output.format_table([]) == []
    assert output.format_table([("\u0301", "x")]) == ["\u0301   x"]


def test_table_does_not_interpret_wrap_or_truncate_cells(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long_text = "word  " * 20_000 + "end"
    rows = [("a", MARKUP), ("b", long_text), ("c", "\x1b[2J\n\t")]
    assert output.format_table(rows) == [f"a  {MARKUP}", f"b  {long_text}", "c  \\x1b[2J\\n\\t"]


def test_progress_on_a_terminal_does_not_interpret_text(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal)
    with output.show_progress() as report_progress:
        report_progress(f"{MARKUP}\x1b[2J")
        assert sys.stderr is terminal
    assert f"{MARKUP}\\x1b[2J" in terminal.getvalue()


def test_progress_in_a_log_is_rate_limited_and_has_no_escape_sequences(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with monkeypatch.context() as patch:
        patch.setattr(output.time, "monotonic", lambda: 0)
        with output.show_progress() as report_progress:
            for now in range(25):
                patch.setattr(output.time, "monotonic", lambda now=now: now)
                report_progress(f"step {now}")
    assert capsys.readouterr() == ("", "step 10\nstep 20\n")


def test_live_report_keeps_its_first_lines_visible(terminal, monkeypatch):
    def generate_reports():
        yield {"lines": [f"{MARKUP}\x1b[2J", *(f"worker {index}" for index in range(50))]}
        screen = terminal.getvalue()
        assert f"{MARKUP}\\x1b[2J" in screen
        assert "worker 0" in screen and "worker 10" not in screen
        yield {"lines": ["second report"]}

    monkeypatch.setattr(sys, "stdout", terminal)
    output.show_live_reports(generate_reports(), lambda report: report["lines"])
    assert "second report" in terminal.getvalue()
