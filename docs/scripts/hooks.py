"""MkDocs hooks that let the pages be written for the repository, and still link truly in the site.

The README and the changelog become pages. Any other linked file from outside docs/ is copied into the site.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES_OUTSIDE = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, name in PAGES_OUTSIDE.items():
        files.append(File.generated(config, name, abs_src_path=str(source)))
    for page in files.documentation_pages():
        source = Path(page.abs_src_path)
        for link in LINK.findall(page.content_string):
            target = (source.parent / link).resolve()
            if not target.is_file():
                raise PluginError(f"{source.relative_to(ROOT)} links to {link}, which is not a file.")
            if _in_site(target) not in files.src_uris:
                files.append(File.generated(config, _in_site(target), abs_src_path=str(target)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    folder, here = Path(page.file.abs_src_path).parent, posixpath.dirname(page.file.src_uri) or "."
    return LINK.sub(lambda link: posixpath.relpath(_in_site((folder / link[0]).resolve()), here), markdown)


def _in_site(path: Path) -> str:
    if path in PAGES_OUTSIDE:
        return PAGES_OUTSIDE[path]
    return path.relative_to(DOCS if path.is_relative_to(DOCS) else ROOT).as_posix()
