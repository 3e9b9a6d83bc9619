from prerequisites import pytest_runtest_setup  # noqa: F401
