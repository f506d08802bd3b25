import ast

import pytest

from lightning_devguard.placement.explain.source import END, body_of_code, running_at


class Refuses:
    """Every operation on it raises."""

    def refuse(self, *args):
        raise RuntimeError

    __add__ = __iadd__ = __call__ = __getitem__ = __setitem__ = __lt__ = refuse


def in_a_long_line(bad):
    return abs(1) + abs(bad(2)) + abs(3)


def in_place(bad):
    bad += 1


def into_a_slice(bad):
    bad[1:] = 2


def in_a_comparison(bad):
    return [bad < 1, 2]


def raised(bad):
    raise RuntimeError(bad)


OPERATIONS = {
    in_a_long_line: "bad(2)",
    in_place: "bad + 1",
    into_a_slice: "bad.__setitem__(1:, 2)",
    in_a_comparison: "bad < 1",
    raised: None,
}


@pytest.mark.parametrize("function", OPERATIONS, ids=lambda function: function.__name__)
def test_the_operation_that_failed(function):
    with pytest.raises(RuntimeError) as caught:
        function(Refuses())
    operation, _, _ = running_at(caught.tb.tb_next)
    assert (operation and ast.unparse(operation)) == OPERATIONS[function]


def values_at_the_return(function, name):
    body = body_of_code(function.__code__)
    (returned,) = body.returned
    values, is_certain = body.reaching(name, (returned.lineno, returned.col_offset))
    return [ast.unparse(value) for value in values], is_certain


def test_a_conditional_assignment_does_not_hide_the_one_before():
    def function(a, flag):
        x = a.first
        with flag:
            x = a.second
        if flag:
            x = a.third
        return x

    assert values_at_the_return(function, "x") == (["a.third", "a.second"], True)


def test_unpacking_and_loops():
    def function(batch, loader):
        x, (y, z) = batch.x, batch.rest
        first, *others = batch
        for item in loader:
            x += item
        return x, y, z, first, others

    assert values_at_the_return(function, "x") == (["x + item", "batch.x"], True)
    assert values_at_the_return(function, "z") == (["batch.rest[1]"], True)
    assert values_at_the_return(function, "first") == (["*batch"], True)
    assert values_at_the_return(function, "item") == (["next(loader)"], False)


def test_comprehensions_and_inner_functions_keep_their_variables():
    def function(x):
        def inner():
            x = 1
            print(x)

        print([2 * x for x in x])
        return x

    body = body_of_code(function.__code__)
    assert body.reaching("x", END) == ([], False)
    assert [ast.unparse(call.func) for call in body.discarded] == ["print"]
