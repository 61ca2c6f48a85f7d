"""What the processes of one run agree on. It reaches each of them through its environment."""

import fnmatch
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace

from sgl_prebuilt.capture import variables
from sgl_prebuilt.capture.folders import is_real
from sgl_prebuilt.capture.libraries import HOST_COMPILERS
from sgl_prebuilt.pack.manifest import known_fields


@dataclass(frozen=True)
class Context:
    #: False under `record`, where compiling is no miss.
    serving: bool = True
    #: Wheels, or their installed folders.
    packs: Sequence[str] = ()
    #: Whether each process also takes the wheels that are installed for it.
    installed: bool = False
    #: A miss raises UnsupportedError, unless one of the patterns in `allow` matches it.
    strict: bool = False
    allow: Sequence[str] = ()
    #: Only the very variant that the JIT would compile is served.
    exact: bool = False
    #: Journal's arguments, under `record` and `run --record-misses`.
    journal: Sequence[str] = ()
    #: Whether `record` or `run` reads the outcomes once the command has ended.
    counted: bool = False
    #: What `program_signs` gave for the command.
    program: Sequence[str] = ()
    #: The folder that misses are collected in.
    misses: str = ""
    #: Those of CC and CXX that named a real compiler, before they were led to the stand-ins.
    named_compilers: Sequence[str] = ()
    #: The run's folder and its file of events. Both are empty until a process needs them.
    folder: str = ""
    events: str = ""

    @classmethod
    def inherited(cls) -> "Context | None":
        """None if capture is switched off."""
        if (mode := variables.mode()) == variables.OFF:
            return None
        context = cls._in_environment() or cls(installed=True)
        return replace(
            context,
            strict=context.serving and (context.strict or mode == variables.STRICT),
            allow=list(dict.fromkeys([*context.allow, *variables.allowed()])),
            misses=context.misses or variables.misses_folder(),
        )

    @classmethod
    def of_the_outer_command(cls) -> "Context | None":
        """That of a `record` or a counting `run` around this process, whatever the switch says."""
        outer = cls._in_environment()
        return outer if outer and outer.counted and os.access(outer.events, os.W_OK) else None

    @classmethod
    def _in_environment(cls) -> "Context | None":
        text = os.environ.get(variables.CONTEXT)
        return cls(**known_fields(cls, json.loads(text))) if text else None

    def within(self, outer: "Context") -> "Context":
        """It adds to the outer one, and takes nothing away. It needs a folder of its own."""
        return replace(
            self,
            packs=list(dict.fromkeys([*self.packs, *outer.packs])),
            installed=self.installed or outer.installed,
            strict=self.strict or outer.strict,
            allow=[*outer.allow, *self.allow],
            exact=self.exact or outer.exact,
            journal=self.journal or outer.journal,
            counted=self.counted or outer.counted,
            program=outer.program,
            misses=outer.misses,
            named_compilers=outer.named_compilers,
            events=outer.events,
        )

    def to_environment(self) -> dict[str, str]:
        return {
            variables.SWITCH: variables.STRICT if self.strict else variables.ON,
            # The switch alone says so, and a start script may set that for one of its programs.
            variables.CONTEXT: json.dumps(
                asdict(replace(self, strict=self.strict and self.counted))
            ),
            variables.FOLDER: self.folder,
        }

    def allows(self, names: Iterable[str]) -> bool:
        """A dotted name, such as MODULE.FUNCTION, also goes by its last part."""
        spellings = [text for name in names for text in (name, name.rpartition(".")[2])]
        return any(
            name == pattern or fnmatch.fnmatchcase(name, pattern)
            for name in spellings
            for pattern in self.allow
        )

    def has_compiler(self, variable: str) -> bool:
        """Whether the machine has a real one for C or for C++: `variable` is CC or CXX."""
        return variable in self.named_compilers or any(map(is_real, HOST_COMPILERS[variable]))

    @property
    def may_compile(self) -> bool:
        return not self.strict or bool(self.allow)
