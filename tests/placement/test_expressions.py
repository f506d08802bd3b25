import ast

import pytest

from lightning_devguard.placement.explain.expressions import read


@pytest.mark.parametrize(
    "expression",
    [
        "a.b.c(d, e=f[0], g=1)",
        "library.call(a @ b, -c) / 2",
        "a(b)(c).d",
        "(a >= b).sum() + library.constant",
        "f([a, b], c.d[e])",
        "a[1:] + a[:b] + a[::2] + a[:, 0] + a[b:c, None, :-1]",
    ],
)
def test_expressions_come_back_as_written(expression):
    function = eval(f"lambda a, b, c, d, e, f: {expression}")
    assert [ast.unparse(node) for node in read(function.__code__).returned] == [expression]


def test_an_assignment_to_a_slice_is_an_operation():
    def function(a, b):
        a[b:] = b

    operations = [ast.unparse(node) for node in read(function.__code__).operations.values()]
    assert "a.__setitem__(b:, b)" in operations


def test_a_conditional_assignment_does_not_hide_the_one_before():
    def function(a, flag):
        x = a.first
        x = a.second
        if flag:
            x = a.third
        return x

    stores, certain = read(function.__code__).reaching("x", 1000)
    assert [ast.unparse(store.value) for store in stores] == ["a.third", "a.second"]
    assert certain
