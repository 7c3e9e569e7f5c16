import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import kodachi as kd
from kodachi.compiling import (
    ParameterizedFunction,
    call_address,
    compile_function,
    get_kernel_address,
    inline,
    kernel,
    kernels,
)
from kodachi.compiling.fingerprint import compute_fingerprint, get_global_references
from kodachi.errors import CompileError, SettingError
from kodachi.model_selection.hashing import hash_component

HELPERS = "FACTOR = {}\ndef scale_value(x):\n    return x * FACTOR\n"


def test_compile_function_detects_redefinitions():
    namespace = {"__name__": "__main__"}
    exec("TABLE = (1, 2)\ndef inner(i): return TABLE[i]\ndef outer(i): return inner(i)", namespace)
    first = compile_function(namespace["outer"])
    assert first(1) == 2
    assert compile_function(namespace["outer"]) is first
    namespace["TABLE"] = (1, 5)
    assert compile_function(namespace["outer"])(1) == 5
    exec("def inner(i): return -TABLE[i]", namespace)
    assert compile_function(namespace["outer"])(1) == -5


def test_parameterized_function_does_not_recompile_for_new_values():
    line = ParameterizedFunction(lambda x, slope=1, offset=0.0: slope * x + offset)
    steep = line(slope=3)(offset=0.5)
    call = compile_function(line.bind_parameters())
    assert compile_function(steep.bind_parameters()) is call
    assert (call(line.parameters, 2.0), call(steep.parameters, 2.0)) == (2, 6.5)
    np.testing.assert_array_equal(steep(slope=1).parameters, [1, 0.5])
    with pytest.raises(SettingError, match="Did you mean 'slope'"):
        line(slop=2)


def test_kernel_dispatcher_is_shared_by_racing_threads(monkeypatch):
    monkeypatch.setattr(kernels, "create_dispatcher", lambda *_: time.sleep(0.05) or object())
    new_kernel = kernel(lambda: 0)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: new_kernel.numba_object, range(2))
    assert first is second is new_kernel.numba_object


def test_compile_function_binds_keyword_only_parameters():
    def combine_digits(ones, tens=1, *, hundreds=2):
        return ones + 10 * tens + 100 * hundreds

    def call_all_forms(x):
        return (
            combine_digits(x),
            combine_digits(x, 3),
            combine_digits(x, hundreds=5),
            combine_digits(x, 3, hundreds=5),
        )

    assert compile_function(call_all_forms)(7) == (217, 237, 517, 537)
    combine_digits.__kwdefaults__["hundreds"] = 9
    assert compile_function(call_all_forms)(7) == (917, 937, 517, 537)


@pytest.fixture
def define_function(tmp_path, monkeypatch):
    """Return a function that executes source code with `lazy_helpers` importable."""
    (tmp_path / "lazy_helpers.py").write_text(HELPERS.format(2))
    monkeypatch.syspath_prepend(tmp_path)

    def execute_source(source):
        namespace = {"__name__": "__main__"}
        exec(source, namespace)
        return namespace["function"]

    yield execute_source
    sys.modules.pop("lazy_helpers", None)


@pytest.mark.parametrize(
    ("statement", "expression"),
    [
        ("import lazy_helpers", "lazy_helpers.scale_value(x)"),
        ("from lazy_helpers import scale_value", "scale_value(x)"),
        ("from lazy_helpers import FACTOR", "FACTOR * x"),
    ],
)
def test_lazy_import_is_equivalent_to_eager_import(define_function, statement, expression):
    source = f"{statement}\ndef function(x): return {expression}"
    lazy_function = define_function(f"lazy {source}")
    assert "lazy_helpers" not in sys.modules
    references = get_global_references(lazy_function)
    eager_function = define_function(source)
    assert references == get_global_references(eager_function)
    fingerprint = compute_fingerprint(define_function(f"lazy {source}"))
    assert fingerprint == compute_fingerprint(eager_function)
    assert kernel(define_function(f"lazy {source}"))(3) == 6


def test_kernel_resolves_lazy_standard_library_import(define_function):
    assert kernel(define_function("lazy import math\ndef function(x): return math.sqrt(x)"))(4) == 2


def test_annotations_are_not_evaluated(define_function):
    function = define_function("def function(x: Undefined, q: Undefined = 2.0): return x * q")
    wrapped = ParameterizedFunction(function)
    assert compile_function(wrapped.bind_parameters())(wrapped.parameters, 3.0) == 6
    metric = define_function("def function(truth: Undefined, predicted: Undefined): return 0.0")
    assert kd.metric("values", better="lower")(metric).name == "function"


@pytest.mark.parametrize(
    "definition",
    [
        "@numba.vectorize\ndef helper(x): return x * FACTOR",
        "@numba.vectorize(['f8(f8)'])\ndef helper(x): return x * FACTOR",
        "@numba.guvectorize('()->()')\ndef helper(x, out): out[0] = x * FACTOR",
        "@numba.extending.intrinsic\ndef helper(context, x): return FACTOR",
        "@numba.experimental.jitclass([])\nclass helper:\n def __init__(self): FACTOR",
    ],
)
def test_fingerprint_covers_numba_decorated_helpers(define_function, definition):
    source = f"import numba\nFACTOR = {{}}\n{definition}\ndef function(x): return helper(x)"
    first, same, edited = (
        compute_fingerprint(define_function(source.format(factor))) for factor in (2, 2, 3)
    )
    assert first == same != edited


def test_edited_vectorized_helper_is_recompiled(define_function):
    source = "import numba\n@numba.vectorize\ndef helper(x): return x * {}\n"
    for factor in (2, 3):
        function = define_function(f"{source.format(factor)}def function(x): return helper(x)")
        assert compile_function(function)(1.0) == factor


def test_component_hash_covers_helper_behind_lazy_import(define_function, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = "lazy from lazy_helpers import scale_value\ndef function(x): return scale_value(x)"
    original_hash = hash_component(define_function(source))
    (tmp_path / "lazy_helpers.py").write_text(HELPERS.format(3))
    del sys.modules["lazy_helpers"]
    assert hash_component(define_function(source)) != original_hash


def test_inline_function_raises_when_called_from_python():
    with pytest.raises(CompileError, match="only a kernel can call"):
        inline(lambda x: x)(1)


def test_inline_function_is_both_inlined_and_called_by_address():
    double = inline(lambda x: 2 * x)
    call = kernel(lambda address, x: double(x) + call_address(address, (x,), 0.0))
    assert call(get_kernel_address(double, 0.0), 1.5) == 6


def test_disabled_jit_raises_setting_error(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(SettingError, match="NUMBA_DISABLE_JIT"):
        kernel(lambda x: x)(1)


def test_global_references_omit_failed_lazy_import(define_function):
    function = define_function("lazy import not_installed\ndef function(): return not_installed")
    assert get_global_references(function) == {}


def test_importing_kernels_does_not_import_numba():
    program = "import sys, kodachi.trees; print({'numba', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
