"""Static package indexes (PEP 503, with PEP 658 metadata), one for each flavour.

A project's page is the record of what has been published. Its links are only ever added to.
"""

import html
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from email.parser import BytesHeaderParser
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote, unquote

from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt._shared.publishing import write_whole
from sgl_prebuilt.errors import Error, PackError
from sgl_prebuilt.pack.files import chunks
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.pack.verify import verify_files, verify_wheel
from sgl_prebuilt.pack.wheel_file import canonical_name, open_wheel

FORMAT = 1
_FORMAT_NAME = "sgl-prebuilt:index-format"
#: It holds no pack and builds every flavour, so it goes into each flavour's index.
_BUILDER = Path("sgl-prebuilt-build")

#: Each link's attributes, by its text.
Links = dict[str, dict[str, str]]


@dataclass(frozen=True)
class _Release:
    source: Path
    #: The project's folder, relative to the root: flavour, then name. At first, _BUILDER has none.
    folder: Path
    sha256: str
    metadata: bytes

    @property
    def link(self) -> dict[str, str]:
        metadata_digest = f"sha256={digest(self.metadata)}"
        requires = BytesHeaderParser().parsebytes(self.metadata)["Requires-Python"]
        return {
            "href": f"{quote(self.source.name)}#sha256={self.sha256}",
            "data-core-metadata": metadata_digest,
            "data-dist-info-metadata": metadata_digest,  # its name before PEP 714
            **({"data-requires-python": str(requires)} if requires else {}),
        }


def publish(wheels: Sequence[Path], root: Path) -> list[Path]:
    """Adds the wheels under `root`, and returns the new ones. If one is refused, none is added."""
    examined = [_examine(wheel) for wheel in wheels]
    _make_folder(root)
    with locked(root):
        releases = _in_each_flavour(examined, root)
        for partial in (*root.glob("cu*/.*.partial"), *root.glob("cu*/*/.*.partial")):
            partial.unlink()  # from a run that was killed
        pages = {release.folder: _read_links(root / release.folder) for release in releases}
        added = []
        for release in releases:
            name, links = release.source.name, pages[release.folder]
            target = root / release.folder / name
            known = {digest(target.read_bytes())} if target.exists() else set()
            if name in links:
                known.add(links[name]["href"].rpartition("#sha256=")[2])
            if known - {release.sha256}:
                raise Error(
                    f"{target} is already published with other bytes than {release.source}. "
                    "A published file never changes: release a new version."
                )
            if name not in links or not target.exists():
                added.append(release)
            links.setdefault(name, release.link)

        # Files first, then the pages that lead to them, so that no link ever dangles.
        with ExitStack() as undo:
            for release in added:
                target = root / release.folder / release.source.name
                metadata = target.with_name(f"{target.name}.metadata")
                for path in (metadata, target):
                    if not path.exists():
                        undo.callback(path.unlink, missing_ok=True)
                _write(metadata, release.metadata)
                _write(target, release.source.read_bytes())
            undo.pop_all()
        for folder, links in pages.items():
            _write_page(root / folder, links)
        for flavour in {(root / folder).parent for folder in pages}:
            projects = (page.parent.name for page in flavour.glob("*/index.html"))
            _write_page(flavour, {name: {"href": f"{quote(name)}/"} for name in projects})
    return [root / release.folder / release.source.name for release in added]


def _in_each_flavour(releases: list[_Release], root: Path) -> list[_Release]:
    placed = [release for release in releases if release.folder != _BUILDER]
    flavours = {Path(page.parent.name) for page in root.glob("cu*/index.html")}
    flavours |= {release.folder.parent for release in placed}
    if not flavours:
        raise Error(f"{root} has no flavour yet; add a wheel of sgl-prebuilt along with {_BUILDER}")
    builders = (release for release in releases if release.folder == _BUILDER)
    return placed + [replace(b, folder=f / _BUILDER) for b in builders for f in sorted(flavours)]


def _examine(path: Path) -> _Release:
    is_builder = canonical_name(path.name.partition("-")[0]) == _BUILDER.name
    if problems := verify_files(path) if is_builder else verify_wheel(path).problems:
        raise PackError("\n  ".join([f"{path} does not pass `sgl-prebuilt verify`:", *problems]))
    with open_wheel(path) as wheel:
        flavour = "" if is_builder else wheel.pack().manifest.flavour
        folder = Path(flavour, canonical_name(wheel.name))
        metadata = b"".join(chunks(zipfile.Path(wheel.archive, f"{wheel.dist_info}/METADATA")))
    return _Release(path, folder, digest(path.read_bytes()), metadata)


class _PageReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: Links = {}
        self.format: str | None = None
        self.complete = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        fields = {name: value or "" for name, value in attrs}
        if tag == "meta" and fields.get("name") == _FORMAT_NAME:
            self.format = fields.get("content")
        elif tag == "a" and "href" in fields:
            self.links[unquote(fields["href"].partition("#")[0])] = fields

    def handle_endtag(self, tag: str) -> None:
        self.complete |= tag == "html"


def _read_links(folder: Path) -> Links:
    page, reader = folder / "index.html", _PageReader()
    if page.exists():
        reader.feed(page.read_text("utf-8-sig", errors="replace"))
        if reader.format != str(FORMAT) or not reader.complete:
            raise Error(
                f"{page} is truncated, or is not in index format {FORMAT}, so rewriting it could "
                "lose releases. Restore it, or delete it and pass every wheel of its folder again."
            )
    return reader.links


def _write_page(folder: Path, links: Links) -> None:
    def anchor(text: str) -> str:
        attributes = (f'{html.escape(k)}="{html.escape(v)}"' for k, v in links[text].items())
        return f"<a {' '.join(attributes)}>{html.escape(text)}</a><br>"

    lines = [
        "<!DOCTYPE html>",
        '<html><head><meta charset="utf-8">',
        '<meta name="pypi:repository-version" content="1.0">',
        f'<meta name="{_FORMAT_NAME}" content="{FORMAT}">',
        "<title>Package index</title></head><body>",
        *map(anchor, sorted(links)),
        "</body></html>\n",
    ]
    _write(folder / "index.html", "\n".join(lines).encode())


def _write(path: Path, data: bytes) -> None:
    """Readable by all, whatever the umask, since a web server runs as another user."""
    _make_folder(path.parent)
    write_whole(path, data, mode=0o644)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(folder.stat().st_mode | 0o755)
