"""A program written for the release finds every name, and can call it in the same way."""

import pkgutil

import pytest

import toolkit as tk
from tests.release.surface import describe, incompatibilities, released

RELEASE = released("names")


@pytest.mark.parametrize("name", RELEASE["names"])
def test_a_name_takes_the_released_calls(name):
    assert incompatibilities(RELEASE["names"][name], describe(name)) == []


@pytest.mark.parametrize("package", RELEASE["__all__"])
def test_a_star_import_gives_the_released_names(package):
    imported = {}
    exec(f"from {package} import *", imported)
    assert set(RELEASE["__all__"][package].split()) - set(imported) == set()


@pytest.mark.parametrize("name", RELEASE["bases"])
def test_a_class_keeps_its_base(name):
    assert issubclass(pkgutil.resolve_name(name), pkgutil.resolve_name(RELEASE["bases"][name]))


def test_either_name_catches_a_usage_error():
    assert pkgutil.resolve_name("toolkit.errors.UsageError") is tk.UsageError


def test_a_failed_worker_has_a_status_and_a_message():
    failed = pkgutil.resolve_name("toolkit.diagnose.WorkerFailed")("crash", "It died.")
    assert (failed.status, failed.message, str(failed)) == ("crash", "It died.", "It died.")


def test_a_backend_needs_to_define_only_compile():
    assert tk.backends.Backend.__abstractmethods__ == {"compile"}


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        ("(a, b=1, *, c=2, **rest)", True),
        ("(a, b=1, new=0, *, newer=0, c=2, **rest)", True),
        ("(a, new=0, b=1, *, c=2, **rest)", False),
        ("(a, b=1, *, c=2, new, **rest)", False),
        ("(renamed, b=1, *, c=2, **rest)", False),
        ("(a, b=2, *, c=2, **rest)", False),
        ("(a, b, *, c=2, **rest)", False),
        ("(a, *, b=1, c=2, **rest)", False),
        ("(a, /, b=1, *, c=2, **rest)", False),
        ("(a, b=1, **rest)", False),
        ("(a, b=1, *, c=2)", False),
        ("attribute", False),
    ],
)
def test_the_check_allows_growth_and_nothing_else(now, compatible):
    assert (incompatibilities("(a, b=1, *, c=2, **rest)", now) == []) == compatible
