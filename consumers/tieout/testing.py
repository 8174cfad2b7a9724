"""A pytest plugin for testing handlers on a real database, without Kafka.

pytest loads this file in every project that has tieout installed, so the rest of tieout is imported only on use.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

from tieout.handlers.app import App

if TYPE_CHECKING:
    from tieout.runtime.courier import Courier


@pytest.fixture
def courier() -> Iterator[Callable[..., "Courier"]]:
    """`courier(app)` uses the database in $TIEOUT_TEST_DSN, and `courier(app, dsn)` another."""
    from tieout.runtime.courier import courier_for

    with contextlib.ExitStack() as stack:

        def make(app: App, dsn: str | None = None) -> "Courier":
            if not (dsn := dsn or os.environ.get("TIEOUT_TEST_DSN")):
                pytest.fail("Which database? Set TIEOUT_TEST_DSN, or call courier(app, dsn).", pytrace=False)
            return stack.enter_context(courier_for(app, dsn))

        yield make
