"""Copies of the notebooks that work away from the repository: one at a time, or the whole book in a zip.

The site offers these copies, and `make test` runs them under Colab's versions. Nothing here needs Sphinx.
"""

import base64
import mimetypes
import posixpath
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory
from urllib.parse import unquote, urlsplit
from zipfile import ZIP_DEFLATED, ZipFile

import nbformat
from hatchling.builders.wheel import WheelBuilder

LABS = "notebooks/labs"
LABS_PAGE = "book/labs.html"
FOLDED = {"cellView": "form", "jupyter": {"source_hidden": True}}  # on Colab, and in Jupyter
# Code and mathematics are matched first, so that `f[i](x)` inside them is not taken for a link.
LINK = re.compile(
    r"(?P<ticks>`+).+?(?P=ticks)|\$\$.+?\$\$|(?<!\\)\$(?!\s)[^$\n]+?(?<!\s)\$(?!\d)"
    r"|(?P<image>!?)\[(?P<text>(?:[^\[\]]|\[[^\[\]]*\])*)\]\((?P<target>[^\s()]+)(?: \"[^\"]*\")?\)"
    r'|<a href="(?P<href>[^"]+)">(?P<label>.*?)</a>',
    re.DOTALL,
)


def site_address(baseurl: str, repository: str) -> str:
    """Where the site is published: at `baseurl`, or else on the GitHub Pages of a repository on GitHub."""
    if baseurl:
        if urlsplit(baseurl).scheme not in ("http", "https"):
            raise ValueError(f"html.baseurl in _config.yml must begin with https://, but is {baseurl!r}")
        return f"{baseurl.rstrip('/')}/"
    address = urlsplit(repository.removesuffix(".git"))
    if address.hostname != "github.com":
        return ""
    owner, name = address.path.strip("/").split("/")
    host = f"{owner.lower()}.github.io"
    return f"https://{host}/" if name.lower() == host else f"https://{host}/{name}/"


@dataclass(frozen=True)
class Links:
    """Where a copy's links lead. Every file is named from the root, as in `book/running.md`."""

    root: Path
    site: str = ""  # the site's address, if it is known
    beside: Collection[str] = ()  # the files that travel with the copy
    # The site spells some headings' anchors otherwise than Markdown does: (file, Markdown's) -> the site's.
    anchors: Mapping[tuple[str, str], str] = field(default_factory=dict)

    def rewrite(self, markdown: str, name: str) -> str:
        """The Markdown of the file `name`, with plain text in place of each link that would lead nowhere."""

        def replace(match: re.Match[str]) -> str:
            target = match["target"] or match["href"]
            if target is None or (address := self._address(target, name, bool(match["image"]))) == target:
                return match[0]
            text = match["text"] or match["label"] or ""
            return f"{match['image'] or ''}[{text}]({address})" if address else text

        return LINK.sub(replace, markdown)

    def _address(self, target: str, name: str, is_image: bool) -> str | None:
        parts = urlsplit(target)
        file = posixpath.normpath(posixpath.join(posixpath.dirname(name), unquote(parts.path)))
        if parts.scheme or parts.netloc or not parts.path or file in self.beside:
            return target
        if is_image:
            encoded = base64.b64encode((self.root / file).read_bytes()).decode()
            return f"data:{mimetypes.guess_type(file)[0]};base64,{encoded}"
        if not self.site:
            return None
        if posixpath.dirname(file) == LABS:
            return self.site + LABS_PAGE
        if page := re.fullmatch(r"((?:book|notebooks|slides)/[^/]+)\.(?:md|ipynb|html)", file):
            anchor = self.anchors.get((file, parts.fragment), parts.fragment)
            return f"{self.site}{page[1]}.html" + (f"#{anchor}" if anchor else "")
        return None


@cache
def setup_source() -> str:
    """A set-up cell that holds the wheel of the checkout whose `tq` executed the chapters."""
    checkout = Path(find_spec("tq").origin).parents[1]
    with TemporaryDirectory() as folder:
        (wheel,) = map(Path, WheelBuilder(str(checkout)).build(directory=folder, versions=["standard"]))
        encoded = base64.b64encode(wheel.read_bytes()).decode()
    template = Template(Path(__file__).with_name("download_setup.txt").read_text(encoding="utf-8"))
    return template.substitute(name=wheel.name, wheel=encoded).rstrip()


def notebook_copy(notebook: nbformat.NotebookNode, name: str, links: Links) -> nbformat.NotebookNode:
    """The notebook with `tq` inside its set-up cell, with links that work, and without its slides."""
    copy = deepcopy(notebook)
    copy.cells = [cell for cell in copy.cells if not _is_for_the_deck(cell)]
    for cell in copy.cells:
        if "setup" in cell.metadata.get("tags", []):
            cell.source = setup_source()
            cell.metadata.update(FOLDED)
        elif cell.cell_type == "markdown":
            cell.source = links.rewrite(cell.source, name)
    return copy


def _is_for_the_deck(cell: nbformat.NotebookNode) -> bool:
    """The slides and the heading above them are the text that a chapter's page leaves out."""
    return cell.cell_type == "markdown" and "remove-cell" in cell.metadata.get("tags", [])


def read_notebook(path: Path) -> nbformat.NotebookNode:
    return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)


def text_of_copy(name: str, links: Links) -> str:
    """What the reader gets for a notebook or a Markdown page."""
    path = links.root / name
    if path.suffix == ".ipynb":
        return nbformat.writes(notebook_copy(read_notebook(path), name, links)) + "\n"
    return links.rewrite(path.read_text(encoding="utf-8-sig"), name)


def write_zip(path: Path, links: Links) -> None:
    """All the files in `links.beside`, laid out as in the repository, in a folder named after the zip."""
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name in sorted(links.beside):
            if name.endswith((".ipynb", ".md")):
                archive.writestr(f"{path.stem}/{name}", text_of_copy(name, links))
            else:
                archive.writestr(f"{path.stem}/{name}", (links.root / name).read_bytes())
