import pytest

pytest.register_assert_rewrite("tests.cvxpy_front_end.comparison")
