"""Three CUDA features that `cupyx.jit` lacks, added through its private extension API."""

from typing import Any

import numpy as np
from cupyx.jit import _cuda_typerules, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Data


class _LocalArrayType(_cuda_types.SharedMem):  # type: ignore[misc]
    def declvar(self, name: str, init: Any) -> str:
        return f"{self.child_type} {name}[{self._size}]"


class _AllocateLocal(BuiltinFunc):  # type: ignore[misc]
    def call_const(self, env: Any, dtype: Any, size: int) -> Any:
        name, item_type = env.get_fresh_variable_name("_local"), _cuda_typerules.to_ctype(dtype)
        env.decls[name] = env.locals[name] = Data(name, _LocalArrayType(item_type, size))
        return Data(name, _cuda_types.Ptr(item_type))


class _FenceMemory(BuiltinFunc):  # type: ignore[misc]
    def call_const(self, env: Any) -> Any:
        return Data("__threadfence()", _cuda_types.void)


class _Divide(BuiltinFunc):  # type: ignore[misc]
    def call(self, env: Any, dividend: Any, divisor: Any) -> Any:
        a, b = Data.init(dividend, env), Data.init(divisor, env)
        if b.ctype.dtype == np.float32:
            return Data(f"__fdividef({a.code}, {b.code})", b.ctype)
        return Data(f"({a.code} / {b.code})", b.ctype)


#: (dtype, size) -> an uninitialized per-thread array, in registers if every index is constant.
allocate_local: Any = _AllocateLocal()
#: Order this thread's earlier global memory accesses before its later ones, for all blocks.
fence_memory: Any = _FenceMemory()
#: (a, b) -> a / b. In float32 it is four times faster than IEEE division, and within 2 ulp.
divide: Any = _Divide()
