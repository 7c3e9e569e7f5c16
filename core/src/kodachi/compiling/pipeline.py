"""Numba compiler pipelines that omit unused work, and the serialization of their results."""

import pickle
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen, compiler, serialize


class _MachineCodeLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """Skip declarations, for each of which Numba would build a pass manager."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)


class _BitcodeLibrary(_MachineCodeLibrary):
    """Optimized LLVM IR that callers link to. It is never added to the execution engine."""

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class MachineCodePipeline(compiler.Compiler):  # type: ignore[misc]
    """Compiles a function that is called from Python or by address."""

    file_suffix = ".code"

    def compile_extra(self, function: Any) -> Any:
        engine = self.state.targetctx.codegen()
        self.state.library = _MachineCodeLibrary(engine, function.__qualname__)
        self.state.library.enable_object_caching()
        result = super().compile_extra(function)
        # An inlined callee has no machine code of its own through which to set its environment.
        for environment in result._find_referenced_environments():
            engine.set_env(environment.env_name, environment)
        return result

    @staticmethod
    def serialize_result(result: Any) -> bytes:
        # The annotation is a listing for debugging, which is slow to format.
        return bytes(serialize.dumps(result._replace(type_annotation="")._reduce()))

    @staticmethod
    def deserialize_result(payload: bytes, target_context: Any) -> Any:
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))


class BitcodePipeline(compiler.Compiler):  # type: ignore[misc]
    """Compiles a function that is only inlined, and so needs no machine code."""

    file_suffix = ".bitcode"

    def compile_extra(self, function: Any) -> Any:
        target_context = self.state.targetctx
        self.state.library = _BitcodeLibrary(target_context.codegen(), function.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)._replace(entry_point=_make_entry_point())
        target_context.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result

    @staticmethod
    def serialize_result(result: Any) -> bytes:
        result.fndesc.typemap = result.fndesc.calltypes = None  # they may not be picklable
        fields = {name: getattr(result, name) for name in ("fndesc", "signature", "environment")}
        fields["referenced_envs"] = result._find_referenced_environments()
        bitcode = result.library._get_module_for_linking().as_bitcode()
        return bytes(serialize.dumps((fields, bitcode, result.library._reload_init)))

    @staticmethod
    def deserialize_result(payload: bytes, target_context: Any) -> Any:
        fields, bitcode, initializers = pickle.loads(payload)
        for initialize in initializers:
            initialize()
        library = _BitcodeLibrary(target_context.codegen(), fields["fndesc"].qualname)
        library._shared_module, library._reload_init = llvm.parse_bitcode(bitcode), initializers
        library._finalized = True
        return compiler.compile_result(
            **fields,
            target_context=target_context,
            typing_context=target_context.typing_context,
            library=library,
            entry_point=_make_entry_point(),
            objectmode=False,
            lifted=(),
        )


def _make_entry_point() -> Any:
    """Return a distinct built-in method, as Numba requires to identify a compiled signature.

    It is never called, because `Kernel` rejects a call of an inline function from Python.
    """
    return object().__sizeof__
