"""A call of any public operator, to put one test through all of them."""

import pytest

from tests.calls.call import Call, arrays_in, mapped
from tests.calls.compare import assert_right
from tests.calls.makers import MAKERS, resized, typical

every_operator = pytest.mark.parametrize("name", MAKERS)

__all__ = [
    "MAKERS",
    "Call",
    "arrays_in",
    "assert_right",
    "every_operator",
    "mapped",
    "resized",
    "typical",
]
