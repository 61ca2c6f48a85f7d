"""The reason codes of outcomes, and the text of a miss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

_MAX_DETAILS = 3
_MAX_QUOTED = 200
RECORD_IT = "Record it with `sgl-prebuilt record`, and build again."


class Reason(str, Enum):
    """These names are public, in the summary of `run`. The first three are those of a hit."""

    EXACT = "exact"
    GENERAL_VARIANT = "general_variant"
    GENERATED_AGAIN = "generated_again"
    NOT_RECORDED = "not_recorded"
    CHANGED = "changed"
    OUTDATED = "outdated"
    UNSUPPORTED = "unsupported"
    NO_ADAPTER = "no_adapter"
    UNSEEN = "unseen"


#: For each reason of a miss, what it says of its subject, and the remedy.
_WORDING = {
    Reason.NOT_RECORDED: ("is in no pack", RECORD_IT),
    Reason.CHANGED: ("is not as recorded", RECORD_IT),
    Reason.OUTDATED: (
        "was recorded by sgl-prebuilt 0.3, whose keys were incomplete",
        "Record it again with `sgl-prebuilt record`, and build again.",
    ),
    Reason.UNSUPPORTED: ("cannot be served", ""),
    Reason.NO_ADAPTER: ("cannot be served", ""),
    Reason.UNSEEN: ("is a process that sgl-prebuilt cannot see", ""),
}


@dataclass(frozen=True)
class Miss:
    reason: Reason
    details: Sequence[str] = ()
    #: What it says of its subject, where the reason's own words would be too vague.
    lead: str = ""
    #: A further sentence.
    note: str = ""
    #: In place of the details when it is collected, if those quote the values of arguments.
    impersonal: Sequence[str] = ()

    def text(self, subject: str) -> str:
        usual, remedy = _WORDING[self.reason]
        more = len(self.details) - _MAX_DETAILS
        details = "; ".join([*self.details[:_MAX_DETAILS], *[f"and {more} more"] * (more > 0)])
        said = ": ".join(filter(None, [self.lead or usual, details.removesuffix(".")]))
        return " ".join(filter(None, [f"{subject} {said}.", remedy, self.note and f"{self.note}."]))


def differences(now: Mapping[str, str], recorded: Mapping[str, str]) -> list[str]:
    """A fact whose value is a digest, written `#...`, is named but not quoted."""
    found = []
    for name in {**now, **recorded}:
        new, old = now.get(name, "unset"), recorded.get(name, "unset")
        if new != old:
            opaque = any(text.startswith("#") or len(text) > _MAX_QUOTED for text in (new, old))
            found.append(f"{name} differs" if opaque else f"{name} is {new}, not {old}")
    return found
