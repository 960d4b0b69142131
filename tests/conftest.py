import os
import signal
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

# Tests import these libraries themselves, and they report home by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

QUICK = """test_layering test_released test_measure engine/test_accounting engine/test_no_false_match
    engine/test_nested engine/test_report
    rewrite/test_exact""".split()


def pytest_addoption(parser):
    parser.addoption(
        "--full-cross", action="store_true", help="cross each tolerance rule with every gross fault"
    )


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    # Hypothesis also draws the constants of every module that is loaded, so a seed would depend on earlier tests.
    providers._get_local_constants = providers.Constants


def pytest_collection_modifyitems(items):
    quick = {Path(__file__).parent / f"{name}.py" for name in QUICK}
    for item in items:
        if item.path in quick:
            item.add_marker(pytest.mark.quick)
