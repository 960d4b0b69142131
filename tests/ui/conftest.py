import sys
from pathlib import Path

import pytest
import support

sys.path.insert(0, str(Path(__file__).parent))

import driving


@pytest.fixture(scope="module")
def browser():
    if not driving.find_chromium():
        support.missing("needs Chromium on PATH, or its path in CHROMIUM")
    with driving.chromium() as started:
        yield started


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report's page from file://, and fails the test on any error or outside request."""
    tabs = []

    def opened(report, **options):
        address = report.to_html(tmp_path / f"{len(tabs)}.html").as_uri()
        tabs.append(driving.Tab(browser, address, offline=True, **options))
        tabs[-1].page.goto(address)
        return driving.Debugger(tabs[-1].page.locator(".odbg")).settled()

    yield opened
    for tab in tabs:
        tab.close()
        assert tab.complaints == []
