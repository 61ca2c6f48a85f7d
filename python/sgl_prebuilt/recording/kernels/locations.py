"""A source file's place as a recording spells it: without the home folder or the user's name."""

import os
import pwd
import re
from contextlib import suppress
from pathlib import Path

from sgl_prebuilt.recording.kernels.scopes import Modules

_HOME, _USER = "~", "$USER"


def stored_location(file: Path, module: str, folder: Path) -> str:
    """Its path from the recording's folder, or from the home folder if that path would enter it."""
    file, home = file.parent.resolve() / file.name, _home()
    if home and file.is_relative_to(home) and not folder.resolve().is_relative_to(home):
        *folders, name = _HOME, *file.relative_to(home).parts
    else:
        *folders, name = Path(os.path.relpath(file, folder)).parts
    packages = module.split(".")  # which the recording names anyway
    return "/".join([*(part if part in packages else _anonymous(part) for part in folders), name])


def find_location(stored: str, folder: Path) -> Path | None:
    """The file, if it is there for this user."""
    start, _, rest = stored.partition("/")
    if start == _HOME and (home := _home()):
        folder, stored = home, rest
    paths = (folder / stored.replace(_USER, user) for user in (*_user_names(), _USER))
    return next((path.resolve() for path in paths if path.is_file()), None)


def find_source(modules: Modules, module: str, stored: str, folder: Path) -> Path | None:
    """By its stored location, if it has one. Or else as a program started in `folder` would."""
    if stored and (file := find_location(stored, folder)):
        return file
    if module.partition(".")[0] in ("__main__", "__mp_main__"):
        return find_location(Path(stored).name, folder) if stored else None
    return modules.file(module, folder if stored else None)


def module_name(name: str) -> str:
    """A program that loads a file may name the module by its path."""
    return Path(name).stem if "/" in name else name


def _anonymous(folder_name: str) -> str:
    for user in _user_names():
        folder_name = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", _USER, folder_name)
    return folder_name


def _home() -> Path | None:
    with suppress(RuntimeError):  # a container's user may have none
        return Path.home().resolve()
    return None


def _user_names() -> list[str]:
    names = [os.environ.get("USER"), os.environ.get("LOGNAME")]
    with suppress(KeyError):
        names.append(pwd.getpwuid(os.getuid()).pw_name)
    return list(dict.fromkeys(filter(None, names)))
