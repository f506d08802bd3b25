import pytest

pytest.register_assert_rewrite("tests.resume.stops")
