import inspect
import math

import numpy as np
import pytest
import scipy.stats

from kodachi.compiling import ParameterizedFunction, compile_function
from kodachi.errors import CompileError

PRICES = {"a": 1.0}


def read_unknown_attribute(values):
    return values.undefined  # expected error


def call_invalid_helper(values):
    return 1.0 + read_unknown_attribute(values)


def read_dict(values):
    total = values[0]
    return total + PRICES["a"]  # expected error


def import_module(values):
    total = values[0]
    import cmath  # expected error

    return total + cmath.pi


def call_math_with_array(values):
    total = values[0]
    return total + math.log(values)  # expected error


def call_scipy(values):
    total = values[0]
    return total + scipy.stats.entropy(values)  # expected error


def use_generator(values):
    total = values[0]
    return total + sum(value * value for value in values)  # expected error


def take_kwargs(values, **kwargs):  # expected error
    return values[0]


def take_extra_argument(values, extra):  # expected error
    return values[0] + extra


def call_recursively(values):  # expected error
    return call_recursively(values[1:]) if len(values) else 0.0


def call_ping(values):
    return call_pong(values)


def call_pong(values):
    return call_ping(values)


def compile_and_call(function):
    wrapped = ParameterizedFunction(function)
    return compile_function(wrapped.bind_parameters())(wrapped.parameters, np.ones(2))


def find_marked_line(function):
    lines, first_line = inspect.getsourcelines(function)
    numbered_lines = enumerate(map(str.strip, lines), first_line)
    return next((number, line) for number, line in numbered_lines if "# expected error" in line)


@pytest.mark.parametrize(
    ("function", "failing_function", "reason"),
    [
        (call_invalid_helper, read_unknown_attribute, "Unknown attribute 'undefined'"),
        (read_dict, read_dict, "'PRICES'"),
        (import_module, import_module, "IMPORT_NAME"),
        (call_math_with_array, call_math_with_array, "log(array(float64"),
        (call_scipy, call_scipy, "scipy"),
        (use_generator, use_generator, "yield"),
        (take_kwargs, take_kwargs, "Name each parameter"),
        (take_extra_argument, take_extra_argument, "missing a required argument: 'extra'"),
    ],
)
def test_compile_error_is_short_and_quotes_user_line(function, failing_function, reason):
    with pytest.raises(CompileError) as raised:
        compile_and_call(function)
    location, quote, explanation = str(raised.value).split("\n")
    number, source = find_marked_line(failing_function)
    assert location == f"Cannot compile {failing_function.__name__}, at {__file__}, line {number}:"
    assert quote.strip() == source
    assert reason in explanation
    assert len(explanation) < 450


def test_compile_error_is_identical_on_retry():
    messages = []
    for _ in range(2):
        with pytest.raises(CompileError) as raised:
            compile_and_call(call_invalid_helper)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("function", [call_recursively, call_ping])
def test_compile_error_reports_recursion(function):
    with pytest.raises(
        CompileError,
        match=r"(?s)Cannot compile (call_recursively|call_p.ng).*Recursion is not supported",
    ):
        compile_and_call(function)
