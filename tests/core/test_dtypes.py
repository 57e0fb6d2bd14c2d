import ml_dtypes
import pytest

from te_rtc.core import dtypes


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=repr)
def test_the_table_agrees_with_numpy(dtype):
    assert (dtype.name, dtype.size) == (dtype.numpy.name, dtype.numpy.itemsize)
    if "float" in dtype.name:
        assert dtype.max == float(ml_dtypes.finfo(dtype.numpy).max)
