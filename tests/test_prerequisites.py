from types import SimpleNamespace

import pytest

from prerequisites import needs, needs_packages, pytest_runtest_setup


def set_up_with(mark):
    pytest_runtest_setup(SimpleNamespace(iter_markers=lambda _: [mark]))


def test_what_is_missing_is_skipped_unless_all_is_required(monkeypatch):
    monkeypatch.delenv("BUCKETLINE_REQUIRE_ALL", raising=False)
    with pytest.raises(pytest.skip.Exception, match="needs nvcc"):
        set_up_with(needs(False, "nvcc"))
    monkeypatch.setenv("BUCKETLINE_REQUIRE_ALL", "1")
    set_up_with(needs_packages("pytest"))
    with pytest.raises(pytest.fail.Exception, match="needs pytest and no_such_package"):
        set_up_with(needs_packages("pytest", "no_such_package"))
