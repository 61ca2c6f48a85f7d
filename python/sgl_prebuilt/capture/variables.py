"""The environment variables that switch capture on. Boot imports this, so it stays light."""

import os

SWITCH = "SGLPREBUILT"
ALLOW = "SGLPREBUILT_ALLOW"
MISSES = "SGLPREBUILT_MISSES"
#: These two are internal: a Context as JSON, and the run's folder.
CONTEXT, FOLDER = "SGLPREBUILT_CONTEXT", "SGLPREBUILT_FOLDER"
#: Set by `freeze`: the file in which each process lists the program's own files.
OWN_FILES = "SGLPREBUILT_OWN_FILES"
#: Set by `freeze` too, which knows by it the processes that have left its session.
JOB = "SGLPREBUILT_JOB"
#: Set for a real tool that a stand-in runs, so that the tools which it starts are real too.
INNER = "SGLPREBUILT_REAL_TOOLS"
ON, STRICT, OFF = "on", "strict", "off"
#: A file in the run's folder, which each process that uses the folder maps into its memory.
MARKER = "in-use"
_SPELLINGS = {
    **dict.fromkeys((ON, "1", "true", "yes"), ON),
    **dict.fromkeys((OFF, "0", "false", "no", ""), OFF),
    STRICT: STRICT,
}
#: By the path of the file.
mappings: dict[str, object] = {}


def mode() -> str:
    """ON, STRICT or OFF. Raises ValueError for a value that is none of them."""
    value = _read(SWITCH)
    if (known := _SPELLINGS.get(value.strip().strip("\"'").lower())) is None:
        raise ValueError(f"{SWITCH} is {value[:40]!r}, and must be {ON}, {STRICT} or {OFF}")
    return known


def allowed() -> list[str]:
    return list(filter(None, map(str.strip, _read(ALLOW).split(","))))


def misses_folder() -> str:
    return (folder := _read(MISSES)) and os.path.abspath(folder)  # noqa: PTH100 (pathlib is slow)


def spellings(name: str) -> tuple[str, str]:
    """This package's other variables start with SGL_PREBUILT, so that works for these too."""
    return name, name.replace("SGL", "SGL_", 1)


def _read(name: str) -> str:
    return next(filter(None, map(os.environ.get, spellings(name))), "")


def list_own_files() -> None:
    if log := os.environ.get(OWN_FILES):
        from sgl_prebuilt.capture.own_files import listen

        listen(log)


def hold(marker: str) -> None:
    """Shows in /proc that this process is seen, and that it needs the file's folder.

    A mapping passes to a forked child, outlasts a daemon's closing of its files, and ends at exec.
    So does a lock on the mapped file.
    """
    import fcntl
    import mmap

    with open(marker, "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
        mappings[marker] = mmap.mmap(file.fileno(), 1, prot=mmap.PROT_READ)
        try:  # noqa: SIM105 (contextlib is slow to import)
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            pass  # the file system has no locks
