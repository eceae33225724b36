import pytest


@pytest.fixture
def charts(monkeypatch):
    """What each figure would show, by name. Nothing is drawn, since drawing takes seconds."""
    drawn = {}

    def draw(chart, looks, files):
        drawn[files[0].stem] = chart
        for file in files:
            file.write_bytes(b"")

    monkeypatch.setattr("abbel_cli.reporting.drawing.draw", draw)
    return drawn


@pytest.fixture
def report(abbel, charts, tmp_path):
    """The JSON of a report on some folders."""
    return lambda *args: abbel("report", *args, "--out", tmp_path / "out", "--json").json
