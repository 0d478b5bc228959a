"""These tests are about the storage itself, so their catalog has the real disk and clock."""

from tests.conftest import catalog

__all__ = ["catalog"]
