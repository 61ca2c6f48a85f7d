"""What a trace of Python code has read: source files, globals and environment variables.

A *shortcut* is a result that lets a library skip its tracing. The library's own key does not cover
all that the trace read, so a shortcut is stored with this, and is served only if nothing differs.
"""

import ast
import builtins
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from sgl_prebuilt.capture.values import captured, opaque, outline
from sgl_prebuilt.recording.artifacts.traced import source_digest

#: A key has the versions of these, or they decide no code.
_STOCK = frozenset(
    {*sys.stdlib_module_names, "sgl_prebuilt", "torch", "triton", "cutlass", "tvm_ffi", "cuda"}
)
#: These differ with the way in which a program is started.
_STARTING = frozenset({"__main__", "__mp_main__", "sitecustomize", "usercustomize"})


@dataclass
class Reads:
    #: Digests, by the module's name.
    files: dict[str, str] = field(default_factory=dict)
    #: The same for the program's other modules, which count only in a process that has them.
    if_imported: dict[str, str] = field(default_factory=dict)
    #: Digests, by "MODULE NAME" or "MODULE CLASS MEMBER".
    values: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    #: For `verify`: where those of `files` lie that are not installed.
    places: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Reads":
        return cls(**json.loads(data))

    def located(self, folder: Path) -> "Reads":
        """With its `places`, as seen from the recording's folder."""
        from sgl_prebuilt.recording.kernels.locations import stored_location

        files = ((name, Path(_file_of(sys.modules.get(name))).absolute()) for name in self.files)
        own = (
            (name, file) for name, file in files if file.is_file() and not is_installed(file.parent)
        )
        return replace(
            self, places={name: stored_location(file, name, folder) for name, file in own}
        )

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    def add_module(self, name: str) -> None:
        if name not in self.files and name.partition(".")[0] not in _STOCK:
            self.files[name] = _source_digest(name)

    def add_variable(self, name: str) -> None:
        self.variables[name] = _variable_digest(name)

    def add_package(self, package: str = "") -> None:
        """Its loaded modules, and the program's own but for its main script."""
        for name, module in list(sys.modules.items()):
            top, file = name.partition(".")[0], _file_of(module)
            # A lazy loader may enter a module under a second name.
            if not file or vars(module).get("__name__") != name or top in _STOCK | _STARTING:
                continue
            if top == package:
                self.add_module(name)
            elif not is_installed(Path(file).parent):
                self.if_imported[name] = _source_digest(name)

    def add_code(self, code: CodeType, module: str) -> None:
        """With the globals that it names, and those of their members that it names too."""
        if module.partition(".")[0] in _STOCK or module not in sys.modules:
            return
        self.add_module(module)
        names = {name for name in code.co_names if not name.startswith("__")}
        namespace = vars(sys.modules[module])
        for name in names & (namespace.keys() | vars(builtins).keys()):  # which one could hide
            owner = namespace.get(name)
            members = names & vars(owner).keys() if isinstance(owner, type | ModuleType) else ()
            for place in (f"{module} {name}", *(f"{module} {name} {member}" for member in members)):
                self.values.setdefault(place, _value_digest(place))

    def add_traced(self, codes: Iterable[CodeType]) -> None:
        modules = list(sys.modules.items())
        by_file = {
            _file_of(m): n for n, m in modules if _file_of(m) and vars(m).get("__name__") == n
        }
        for code in set(codes):
            self.add_code(code, module := by_file.get(code.co_filename, ""))
            for name in code.co_names if module in self.files else ():
                self._add_origins(module, name)

    def _add_origins(self, module: str, name: str) -> None:
        """The program's own modules that one of its globals comes from, or is."""
        value = vars(sys.modules[module]).get(name)
        origins = [(value.__name__, "")] if isinstance(value, ModuleType) else []
        origins += [found for bound, found in _imports(module) if bound in (name, "*")]
        for origin, old_name in origins:
            if _is_own(origin) and (not old_name or name in vars(sys.modules[module])):
                is_new = origin not in self.files
                self.add_module(origin)
                if is_new and old_name:
                    self._add_origins(origin, name if old_name == "*" else old_name)

    def changes(self) -> Iterator[str]:
        imported = {name: v for name, v in self.if_imported.items() if name in sys.modules}
        for name, recorded in (imported | self.files).items():
            if _source_digest(name) != recorded:
                yield f"the source of {name} differs"
        for place, recorded in self.values.items():
            # Nothing can have changed a module that has yet to be imported.
            if place.partition(" ")[0] in sys.modules and _value_digest(place) != recorded:
                yield f"the value of {place.replace(' ', '.')} differs"
        for name, recorded in self.variables.items():
            if _variable_digest(name) != recorded:
                yield f"the variable {name} differs"


def _is_own(module: str) -> bool:
    file = _file_of(sys.modules.get(module))
    return file.endswith(".py") and not is_installed(Path(file).parent)


@cache
def _imports(module: str) -> list[tuple[str, tuple[str, str]]]:
    """For each `from ORIGIN import NAME as BOUND` in a module of the program's."""
    found = []
    with suppress(OSError, SyntaxError, ImportError):
        names = vars(sys.modules[module])
        source = Path(names["__file__"]).read_bytes() if _is_own(module) else b""
        for node in (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.ImportFrom)):
            relative = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(relative, names.get("__package__"))
            found += [(each.asname or each.name, (origin, each.name)) for each in node.names]
    return found


def _variable_digest(name: str) -> str:
    return opaque(repr(os.environ.get(name)))


def _value_digest(place: str) -> str:
    module, *names = place.split()
    value: Any = sys.modules[module]
    for name in names:
        value = getattr(value, "__dict__", {}).get(name)
    if type(value) is str and value.startswith("/"):
        return "a path"
    if type(value) is FunctionType:
        return opaque(outline(value) + captured(value))
    # A table of settings counts, but not a cache, which holds objects or is still empty.
    return opaque(outline(value, depth=int(_is_a_table(value))))


def _is_a_table(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    return bool(items) and all(type(item) in (bool, int, float, str, tuple) for item in items)


def _file_of(module: Any) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


@cache
def _source_digest(name: str) -> str:
    """Empty if it has no file. It is not imported."""
    for file in (
        filter(None, [_file_of(sys.modules.get(name))]) if name in sys.modules else _places(name)
    ):
        with suppress(OSError):
            # A compiled module may have a gigabyte, and is covered by its package's version.
            is_source = file.endswith(".py")
            return source_digest(Path(file)) if is_source else ""
    return ""


def _places(name: str) -> list[str]:
    top, *inner = name.split(".")
    folders, origin = _location(top)
    stems = ["/".join([folder, *inner]) for folder in folders]
    return [f"{stem}{end}" for stem in stems for end in ("/__init__.py", ".py")] or [origin]


@cache
def _location(top: str) -> tuple[list[str], str]:
    with suppress(ValueError, ImportError):
        if spec := importlib.util.find_spec(top):
            return list(spec.submodule_search_locations or ()), spec.origin or ""
    return [], ""


@cache
def is_installed(folder: Path) -> bool:
    is_a_root = folder == Path(os.__file__).parent or any(folder.glob("*.dist-info"))
    return is_a_root or (folder != folder.parent and is_installed(folder.parent))
