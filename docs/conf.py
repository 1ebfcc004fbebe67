"""The docs site. From the repository's root: `sphinx-build -W -c docs . build/docs`."""

import re

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

import tbgae_jax

project, release, copyright = "tbgae_jax", tbgae_jax.__version__, "The tbgae_jax contributors"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinx-mathjax-offline",
]
include_patterns = ["index.md", "C*.md", "docs/*.md", "docs/*.rst", "notebooks/*.ipynb"]
html_theme, html_title = "furo", f"{project} {release}"
html_static_path, html_css_files = ["static"], ["site.css"]
default_role = "code"
myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]
nb_execution_mode = "off"  # The notebooks are saved with their pictures.
# A page has no kernel, so a widget shows its HTML.
nb_mime_priority_overrides = [("html", "application/vnd.jupyter.widget-view+json", None)]
copybutton_exclude = ".linenos, .gp, .go"
napoleon_use_ivar = True
add_module_names = False
strip_signature_backslash = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_mock_imports = ["etils", "flax", "orbax", "tunix"]
autosummary_generate = False


def link_names(app: Sphinx, page: nodes.document) -> None:
    """Links each `tb.name` and `plot.name` in the text to its entry in the reference."""
    for code in list(page.findall(nodes.literal)):
        found = re.match(r"tb(\.\w+)|(plot\.\w+)", code.astext())
        if found and not isinstance(code.parent, nodes.title | nodes.reference | pending_xref):
            target = f"tbgae_jax{found[1] or '.' + found[2]}"
            link = pending_xref(
                "", code.deepcopy(), refdomain="py", reftype="obj", reftarget=target
            )
            code.replace_self(link)


def skip_fields(app: Sphinx, kind: str, name: str, member: object, *_: object) -> bool | None:
    """A named tuple's docstring describes its fields."""
    return str(member.__doc__).startswith("Alias for field number") or None


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", link_names)
    app.connect("autodoc-skip-member", skip_fields)
