"""What a reader can take away from the site: each page's source, the students' labs, and all in one zip."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import nbformat
from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.transforms.post_transforms import SphinxPostTransform
from sphinx.util import logging
from sphinx.util.osutil import relative_uri
from standalone import LABS, Links, read_notebook, site_address, text_of_copy, write_zip

COLAB = "https://colab.research.google.com"
ZIP = "turboquant.zip"


def colab_link(options: dict[str, Any], notebook: str) -> nodes.reference:
    """Colab opens a notebook by its address only on GitHub. Otherwise the reader uploads the download."""
    address = urlsplit(options["repository_url"].removesuffix(".git"))
    if address.hostname != "github.com":
        return nodes.reference("", "upload it to Colab", refuri=COLAB)
    path = f"github{address.path}/blob/{options['repository_branch']}/{notebook}"
    return nodes.reference("", "open in Colab", refuri=f"{COLAB}/{path}")


class LabLinks(SphinxPostTransform):
    """A Markdown link to a lab's notebook becomes its download, followed by a link to Colab."""

    default_priority = 5  # before MyST, which would find no such page

    def run(self, **kwargs: Any) -> None:
        for link in list(self.document.findall(pending_xref)):
            notebook = f"{link['reftarget']}.ipynb"
            if notebook.startswith(f"{LABS}/") and Path(self.app.srcdir, notebook).is_file():
                address = relative_uri(
                    self.app.builder.get_target_uri(link["refdoc"]), f"_sources/{notebook}"
                )
                download = nodes.reference("", "", *link.children, refuri=address, classes=["lab-download"])
                colab = colab_link(self.config.html_theme_options, notebook)
                link.replace_self([download, nodes.Text(" ("), colab, nodes.Text(")")])


def is_blank(lab: nbformat.NotebookNode) -> bool:
    """As `make labs` wrote it for students: neither an instructor's copy nor one that was worked in place."""
    solved = any("BEGIN SOLUTION" in cell.source or cell.get("execution_count") for cell in lab.cells)
    return not solved and any("raise NotImplementedError" in cell.source for cell in lab.cells)


def blank_labs(source: Path) -> list[Path]:
    labs = []
    for path in sorted(source.glob(f"{LABS}/*.ipynb")):
        if is_blank(read_notebook(path)):
            labs.append(path)
        else:
            warning = f"{LABS}/{path.name} is not blank, so it is not published. `make labs` resets it"
            logging.getLogger(__name__).warning(warning)
    return labs


def publish(app: Sphinx, error: Exception | None) -> None:
    """Write over Sphinx's copies of the pages, add the labs, give each file its script, and zip them."""
    if error or app.builder.format != "html":
        return
    source = Path(app.srcdir)

    def name_of(path: str | Path) -> str:
        return Path(path).relative_to(source).as_posix()

    pages = {page: name_of(app.env.doc2path(page)) for page in app.env.found_docs}
    anchors = {
        (name, slug): anchor
        for page, name in pages.items()
        for slug, (_, anchor, _) in app.env.metadata[page].get("myst_slugs", {}).items()
    }
    site = site_address(app.config.html_baseurl, app.config.html_theme_options["repository_url"])
    links, names = Links(source, site, anchors=anchors), [*pages.values(), *map(name_of, blank_labs(source))]
    for name in names:
        text, target = text_of_copy(name, links), Path(app.outdir, "_sources", name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
        Path(f"{target}.js").write_text(f"document.currentScript.fileText = {json.dumps(text)};\n")
    others = map(name_of, [*source.glob("LICENSE"), *source.glob("book/_static/*.png")])
    write_zip(Path(app.outdir, ZIP), replace(links, beside={*names, *others}))


def offer_zip(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    """Add the whole book to each page's menu of downloads."""
    for group in context["header_buttons"]:
        if group.get("label") == "download-buttons":
            button = {"type": "link", "url": context["pathto"](ZIP, 1), "icon": "fas fa-file-zipper"}
            words = {"text": "Whole book", "tooltip": "Every notebook and page, as one zip"}
            group["buttons"].append(button | words | {"label": "download-book-button"})


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_js_file(None, body=Path(__file__).with_name("download.js").read_text(encoding="utf-8"))
    app.add_post_transform(LabLinks)
    app.connect("html-page-context", offer_zip, priority=600)  # after the theme has made the menu
    app.connect("build-finished", publish, priority=100)  # before anything that checks the site's links
    return {"parallel_read_safe": True}
