"""Reuses machine code within one search. Most of TVM's time goes to LLVM, and cuts of a model share its kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


class KernelCache:
    """The kernels that TVM has built so far, each under its complete TIR.

    It starts empty in every `diff`, so the first model is built exactly as the user would build it. The importer
    and all graph passes always run, and only a kernel with the very same TIR is not built again.
    """

    def __init__(self) -> None:
        self._built: dict[
            int, list[tuple[Any, Any, str]]
        ] = {}  # by hash: the TIR, its library, its name there

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Compile and make the virtual machine inside this."""
        import tvm
        import tvm_ffi

        owner = getattr(tvm, "tirx", None) or tvm.tir
        build, lent = owner.build, []

        def build_new(module: Any, *args: Any, **keywords: Any) -> Any:
            functions = dict(module.functions.items())
            if not all(function.attrs.get("global_symbol") for function in functions.values()):
                return build(module, *args, **keywords)  # kernels that call each other stay together
            new = {}
            for variable, function in functions.items():
                name, tir = str(function.attrs["global_symbol"]), function.without_attr("global_symbol")
                if (kernel := self._find(tir)) is None or tvm_ffi.get_global_func(name, allow_missing=True):
                    new[variable] = name, tir
                else:  # the machine looks among the global functions for what its library lacks
                    tvm_ffi.register_global_func(name, kernel)
                    lent.append(name)
            if len(new) < len(functions):
                module = tvm.IRModule({variable: functions[variable] for variable in new}, attrs=module.attrs)
            library = build(module, *args, **keywords) if new else None
            for name, tir in new.values():
                self._built.setdefault(tvm_ffi.structural_hash(tir), []).append((tir, library, name))
            return library

        owner.build = build_new
        try:
            yield
        finally:
            owner.build = build
            for name in lent:
                tvm_ffi.remove_global_func(name)

    def _find(self, tir: Any) -> Any:
        import tvm_ffi

        alike = self._built.get(tvm_ffi.structural_hash(tir), ())
        return next(
            (library[name] for other, library, name in alike if tvm_ffi.structural_equal(tir, other)), None
        )
