"""The one cycle behind every compiler: look up, miss, compile, keep. A process has one broker."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sgl_prebuilt.capture import events, folders, nesting
from sgl_prebuilt.capture.context import Context
from sgl_prebuilt.capture.events import Event, Outcome
from sgl_prebuilt.capture.misses import Miss, Reason, differences
from sgl_prebuilt.capture.nesting import Parent
from sgl_prebuilt.capture.requests import Made, Request
from sgl_prebuilt.capture.shelves import Shelves
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.artifacts.keys import compared
from sgl_prebuilt.recording.artifacts.shipped import Shipped

if TYPE_CHECKING:
    from sgl_prebuilt.capture.keeper import Keeper

Result = TypeVar("Result")
#: Why a request is a miss. It is called only if the answer is needed.
Explain = Callable[[], Miss]


class Broker:
    def __init__(self) -> None:
        #: Until capture is switched on, only a library's bundled kernels are served.
        self.is_on = False
        #: In a stand-in, whose own output libraries swallow: finds the `relay` of its events.
        self.relay: Callable[[], Sequence[int]] = tuple
        #: The packs of libraries that serve their own kernels, by their packages.
        self.bundles: dict[str, Pack] = {}
        self._counted: set[tuple[object, ...]] = set()
        self.configure(Context())

    def configure(self, context: Context) -> None:
        self.context, self.shelves = context, Shelves(context)
        self.keeper: Keeper | None = None
        if context.journal:
            from sgl_prebuilt.capture import keeper  # slow, and only recording needs it

            self.keeper = keeper.Keeper(context.journal)

    def add_bundle(self, package: str, pack: Pack) -> None:
        self.bundles[package] = pack
        self.shelves = Shelves(self.context)  # which tells kernels to look again

    @property
    def recording(self) -> bool:
        return self.keeper is not None

    @property
    def notes_launches(self) -> bool:
        """Whether what Triton's JIT launches goes into a recording, or among collected misses."""
        return self.recording or bool(self.context.misses)

    def folder(self, kind: str) -> Path:
        """For an adapter's files, which the run's processes share."""
        return folders.private(self.context.folder) / kind

    def cache(self, kind: str) -> Path:
        """An empty one for the compiler itself, in place of the user's."""
        return self.folder(kind) / "cache"

    def is_in_use(self, kind: str) -> bool:
        """Whether artifacts of this kind are recorded or served. Then the run has a folder."""
        return bool(self.context.folder) and (self.recording or self.shelves.has(kind))

    def provide(
        self,
        request: Request,
        load: Callable[[Shipped], Result | None],
        compile: Callable[[], Result],
        collect: Callable[[Result], Made | None],
        *,
        candidates: Iterable[Shipped] | None = None,
        explain: Explain | None = None,
        absorbs: Sequence[str] = (),
    ) -> Result:
        """The whole cycle. A compiler whose cache splits it up calls the steps below instead."""
        if (served := self.look_up(request, load, candidates, explain)) is not None:
            return served
        with self.compiling(request, absorbs):
            result = compile()
            made = collect(result) if self.recording else None
        if made:
            self.keep(made, request.kind)
        return result

    def look_up(
        self,
        request: Request,
        load: Callable[[Shipped], Result | None],
        candidates: Iterable[Shipped] | None = None,
        explain: Explain | None = None,
    ) -> Result | None:
        """None after a miss that may be compiled. `load` returns None for one that does not fit."""
        for found in self.find(request) if candidates is None else candidates:
            if (result := load(found)) is not None:
                self.hit(request, found)
                return result
        self.miss(request, explain)
        return None

    def find(self, request: Request) -> list[Shipped]:
        return [] if request.obstacle else self.shelves.with_key(request.kind, request.key)

    def hit(
        self, request: Request, found: Shipped | None = None, reason: Reason = Reason.EXACT
    ) -> None:
        """A part of another compilation is not counted by itself."""
        if not (whole := _whole_of(request.origin)):
            self._count("hit", reason, request)
        elif self.recording and found and found.artifact.lacks_parent(whole.key):
            self.keep(Made(found.artifact, found.contents()), request.kind)

    def miss(self, request: Request, why: Miss | Explain | None = None) -> None:
        """Returns if the program may go on to compile."""
        parent, context = nesting.current(), self.context
        if not context.serving or (parent and parent.missed):
            return
        if (whole := _whole_of(request.origin)) and whole.doubt:
            request, miss = replace(request, name=whole.names[0], nature=""), whole.doubt
        else:
            miss = why if isinstance(why, Miss) else self._explain(request, why)
        text = miss.text(f"{request.name} ({request.nature})" if request.nature else request.name)
        if context.allows([request.name, *request.aliases, *(parent.names if parent else ())]):
            self._count("allowed", miss.reason, request, text)
            return
        if context.misses and self._is_new("collected", text):
            from sgl_prebuilt.capture.keeper import collect  # slow

            collect(request, miss, context.misses)
        if self._count("miss", miss.reason, request, text):
            self.tell(text, request.fallback)
        if context.strict:
            raise UnsupportedError(text)

    def tell(self, miss: str, fallback: str = Request.fallback) -> None:
        if not self.context.strict:
            events.warn(f"{fallback}: {miss}")
        elif not self.context.counted:  # or a program could swallow its error without a trace
            with suppress(RuntimeWarning):
                events.warn(f"miss: {miss}")

    def compiling(self, request: Request, absorbs: Sequence[str] = ()) -> Parent:
        """The parent of all that compiles inside it, once its own miss has been let through."""
        names = request.name, *request.aliases
        return Parent(names, request.origin, request.given_key, True, absorbs=absorbs).nested()

    def serving(self, request: Request, doubt: Miss | None = None) -> Parent:
        """The parent of all that is asked for while a recorded result is loaded."""
        names = request.name, *request.aliases
        return Parent(names, request.origin, request.given_key, doubt=doubt).nested()

    def keep(self, made: Made, kind: str, parents: Sequence[str] = ()) -> None:
        """Records it at once, if this run records. `parents` defaults to the current one."""
        if self.keeper and not nesting.absorbed(kind):
            whole = _whole_of(made.artifact.origin)
            keys = parents or ([whole.key] if whole and whole.key != made.artifact.key else [])
            self.keeper.keep(kind, replace(made.artifact, parents=sorted(keys)), made.contents)

    def _explain(self, request: Request, explain: Explain | None) -> Miss:
        if request.obstacle:
            return Miss(Reason.UNSUPPORTED, [request.obstacle])
        if explain:
            return explain()
        return self.nearest(request)

    def nearest(self, request: Request) -> Miss:
        """How a request differs from the most similar artifact of its name."""
        now = {**request.packages, **request.facts}
        named = (found.artifact for found in self.shelves.named(request.kind, request.name))
        changes = [differences(now, old.packages | compared(old.inputs, now)) for old in named]
        return Miss(Reason.CHANGED, min(changes, key=len)) if changes else Miss(Reason.NOT_RECORDED)

    def _count(self, outcome: Outcome, reason: Reason, request: Request, text: str = "") -> bool:
        """Each once in a process. Returns whether the user has yet to be told of it."""
        if not self._is_new(outcome, text or (request.kind, request.name, request.key)):
            return False
        relay = self.relay() if outcome == "miss" else ()
        event = Event(outcome, reason.value, request.kind, request.name, text, relay)
        return not (events.append(self.context.events, event) and relay)

    def _is_new(self, *event: object) -> bool:
        is_new = event not in self._counted
        self._counted.add(event)
        return is_new


def _whole_of(origin: str) -> Parent | None:
    """The current parent, if what comes from this origin is a part of it."""
    parent = nesting.current()
    return parent if parent and parent.key and parent.origin == origin else None


broker = Broker()
