"""A pytest plugin for tests that need more than the core: nvcc, root or a framework.

`make test` leaves them out. `make test-all` runs them, and skips those that the machine cannot run.
"""

import importlib.util
import os

import pytest


def needs(is_present, what):
    return pytest.mark.needs(is_present=bool(is_present), what=what)


def needs_packages(*names):
    return needs(all(map(importlib.util.find_spec, names)), " and ".join(names))


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not mark.kwargs["is_present"]:
            is_required = os.environ.get("BUCKETLINE_REQUIRE_ALL") == "1"
            (pytest.fail if is_required else pytest.skip)(f"needs {mark.kwargs['what']}")
