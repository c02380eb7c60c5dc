"""A hash of the code of a user's field, which a store's key covers so that the cache is never stale.

It follows the bytecode of the class to every function, class and global value that it names, as long as those are the
user's. So it needs no source file, and neither a comment nor the rest of a script changes it. An installed library
counts by its name and version.
"""

from __future__ import annotations

import copyreg
import dis
import importlib
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import xxhash

from plait._encoding.fields.field import Field
from plait._encoding.text.tokenizer import Tokenizer

_CONSTANTS = (type(None), bool, int, float, complex, str, range, type(Ellipsis))
_LIBRARY_FOLDERS = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")


def code_digest(kind: type, *, with_state: bool = False) -> str:
    """Hash a field's class.

    `with_state` adds what may differ between two processes that run the same code: the content of the lists, dicts
    and other objects that it names, and the libraries' versions.
    """
    return _CodeWalk(kind, with_state).digest()


class _CodeWalk:
    """Goes through all that a class leads to, and hashes each thing once."""

    def __init__(self, kind: type, with_state: bool) -> None:
        self._with_state = with_state
        # The field may itself come from an installed package, whose code then counts in full.
        self._own_packages = {_package_of(base) for base in kind.__mro__ if issubclass(base, Field)} - {"plait"}
        self._waiting: deque[Any] = deque([kind])
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id. It keeps each value alive, so that no id is used again

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        while self._waiting:
            value = self._waiting.popleft()
            inner: list[Any]
            if type(value) is bytes:  # perhaps an array's whole content
                label, inner = xxhash.xxh3_128_hexdigest(value), []
            elif type(value) in _CONSTANTS:
                label, inner = repr(value), []
            elif id(value) in self._numbers and not isinstance(value, tuple | frozenset):
                label, inner = f"#{self._numbers[id(value)][0]}", []
            else:
                if not isinstance(value, tuple | frozenset):  # equal ones are one object in some processes only
                    self._numbers[id(value)] = len(self._numbers), value
                label, inner = self._open(value)
            digest.update(f"{label} {len(inner)};".encode(errors="backslashreplace"))
            self._waiting.extend(inner)
        return digest.hexdigest()

    def _open(self, value: Any) -> tuple[str, list[Any]]:
        """Return a label for a value, and the values inside it."""
        if isinstance(value, FunctionType | type | ModuleType) and self._is_library(value):
            version = getattr(sys.modules.get(_package_of(value)), "__version__", "") if self._with_state else ""
            # A library's decorator keeps the user's function here, and functools.singledispatch its overloads.
            held = vars(value) if isinstance(value, FunctionType) else {}
            return f"{_package_of(value)} {version} {value.__name__}", [held.get("__wrapped__"), held.get("registry")]
        match value:
            case type():
                return "class", [*value.__bases__, *_attributes_of(value)]
            case FunctionType():
                cells = [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
                keywords = tuple((value.__kwdefaults__ or {}).items())
                own = [value.__code__, value.__defaults__, keywords, *cells, *vars(value).items()]
                return "function", [*own, *self._globals_of(value)]
            case CodeType():
                return "code", [value.co_code, value.co_exceptiontable, value.co_names, value.co_consts]
            case ModuleType():  # used as a whole, as by getattr
                return "module", _without_dunders(vars(value))
            case MethodType():
                return "method", [value.__func__, value.__self__]
            case property():
                return "property", [value.fget]
            case cached_property():
                return "property", [value.func]
            case partial():
                return "partial", [value.func, value.args, tuple(value.keywords.items())]
            case staticmethod() | classmethod():
                return "method", [value.__func__]
            case tuple():
                return "tuple", [*value] if type(value) is tuple else [type(value), *value]
            case frozenset():
                return "set", sorted(value, key=repr)
        if hasattr(value, "cache_info"):  # what functools.cache makes of a function
            return "wrapper", [value.__wrapped__]
        return type(value).__name__, self._state_of(value) if self._with_state else []

    def _state_of(self, value: Any) -> list[Any]:
        """Return what pickle would save of an object, so that the user's code inside a library's object counts too."""
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if type(value) is list:
            return value
        if isinstance(value, set):
            return [type(value), *sorted(value, key=repr)]
        # The pickles of these two differ from one process to the next.
        if hasattr(value, "backend_tokenizer"):
            return [repr(Tokenizer.of(value).traits)]
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return [str(value.dtype), tuple(value.shape), value.detach().cpu().flatten().view(torch.uint8).numpy()]
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # a lock or an open file, say. What the field makes of its first records still counts
            return [type(value), vars(value)] if not self._is_library(type(value)) else [type(value)]
        if isinstance(reduced, str):  # the name of a function that is not written in Python
            return [reduced]
        return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]

    def _globals_of(self, function: FunctionType) -> list[Any]:
        """Return the global values that a function reads, also from the user's modules and through its own imports."""
        steps = [step for code in _with_nested(function.__code__) for step in dis.get_instructions(code)]
        steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
        assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        found = []
        for number, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                found += _imported(step.argval, steps[number - 2].argval, steps[number - 1].argval, function)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval not in assigned:
                if step.argval in function.__globals__:
                    found.append(self._attribute_used(function.__globals__[step.argval], steps[number + 1 :]))
                elif step.argval in ("globals", "eval"):
                    found += _without_dunders(function.__globals__)
        return found

    def _attribute_used(self, value: Any, next_steps: Sequence[dis.Instruction]) -> Any:
        """For `helpers.text.clean`, return `clean` alone, so that the rest of those modules may change."""
        for step in next_steps:
            is_own_module = isinstance(value, ModuleType) and not self._is_library(value)
            if not is_own_module or step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or step.argval not in vars(value):
                break
            value = vars(value)[step.argval]
        return value

    def _is_library(self, value: Any) -> bool:
        package = _package_of(value)
        if isinstance(value, FunctionType):
            file = value.__code__.co_filename
        else:
            module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            file = getattr(module, "__file__", None) or ""
        if package in self._own_packages:
            return False
        is_installed = file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file
        return is_installed or package == "plait" or package in sys.builtin_module_names


def _imported(name: str, level: Any, names: Any, function: FunctionType) -> list[Any]:
    """Return what an import statement inside a function brings."""
    dots = "." * level if isinstance(level, int) else ""
    try:
        module = importlib.import_module(dots + name, function.__globals__.get("__package__"))
    except ImportError:
        return []
    if not isinstance(names, tuple):
        return [module]
    __import__(module.__name__, fromlist=names)  # any of them may be a module that is not loaded yet
    return [getattr(module, each, None) for each in names]


def _without_dunders(names: Mapping[str, Any]) -> list[Any]:
    return [(name, value) for name, value in names.items() if not name.startswith("__")]


def _is_set(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _package_of(value: Any) -> str:
    if isinstance(value, FunctionType):  # not by its `__module__`, which `functools.wraps` overwrites
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__).partition(".")[0]


def _attributes_of(kind: type) -> list[Any]:
    """Return a class's own attributes with their names, but not Python's bookkeeping, such as its `__module__`."""
    items = vars(kind).items()
    return [(name, value) for name, value in items if isinstance(value, FunctionType) or not name.startswith("__")]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
