"""A MkDocs hook that checks the relative links of the Markdown files that are outside the site."""

import logging
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import markdown  # type: ignore[import-untyped]
from mkdocs.config.defaults import MkDocsConfig

PAGES = ("README.md", "CONTRIBUTING.md")
# A strict build fails on a warning from any logger under "mkdocs".
log = logging.getLogger("mkdocs.hooks.root_links")


class Page(HTMLParser):
    """The links and anchors of a Markdown file. Like GitHub, it leaves `:::` lines unexpanded."""

    def __init__(self, path: Path, config: MkDocsConfig) -> None:
        super().__init__()
        self.links: list[str] = []
        self.anchors: set[str] = set()
        html = markdown.markdown(
            path.read_text(encoding="utf-8"),
            extensions=["pymdownx.superfences", "tables", "toc"],
            extension_configs={"toc": {"slugify": config.mdx_configs["toc"]["slugify"]}},
        )
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [value for name, value in attrs if value and name in ("href", "src")]
        self.anchors |= {value for name, value in attrs if value and name in ("id", "name")}


def fault_of(link: str, source: Path, config: MkDocsConfig) -> str | None:
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return None
    target = (source.parent / unquote(url.path)).resolve() if url.path else source
    if not (target.is_relative_to(source.parent) and target.exists()):
        return "the repository has no such file"
    anchor = unquote(url.fragment)
    if anchor and target.suffix == ".md" and anchor not in Page(target, config).anchors:
        return f"{target.name} has no such anchor"
    return None


def on_post_build(config: MkDocsConfig) -> None:
    root = Path(config.config_file_path).resolve().parent
    for name in PAGES:
        if not (root / name).exists():
            log.warning("%s is missing, so its links cannot be checked.", name)
            continue
        for link in Page(root / name, config).links:
            if fault := fault_of(link, root / name, config):
                log.warning("%s links to '%s', but %s.", name, link, fault)
