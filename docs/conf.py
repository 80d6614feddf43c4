"""The site. From the repository's root: `sphinx-build -W -c docs . build/site`.

The root is the source folder, so a relative link means the same here as on a repository host.
"""

import re
from pathlib import Path

import padcollate

project = "padcollate"
release = padcollate.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**", "notebooks/*.ipynb"]
exclude_patterns = [".*", "**/.*", "build"]

smartquotes = False  # docstrings quote option values
myst_heading_anchors = 4
nb_execution_mode = "off"  # the tests run the notebooks

autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    # Show what a class inherits from a private base, but not from these.
    "inherited-members": "Rule, ArrayRule, Pad, BaseException, Dataset, Module, Sampler, tuple",
}
napoleon_use_ivar = True
napoleon_use_param = False  # so that arguments which share a description stay together
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"padcollate {release}"
html_show_copyright = False
html_copy_source = False
html_extra_path = ["site/index.html"]
html_static_path = ["site/static"]
html_css_files = ["wrap.css"]

PUBLIC_NAMES = {
    name: f"{module}.{name}"
    for page in Path(__file__).parent.glob("reference/*.rst")
    for module, name in re.findall(r"^\.\. auto\w+:: ([\w.]+)\.(\w+)", page.read_text(), re.M)
}


def code_as_rst(match):
    code = match[1]
    # A lower-case word such as `samples` is more often an argument than the function of that name.
    is_link = code in PUBLIC_NAMES and (not code.islower() or "_" in code)
    markup = f":py:obj:`~{PUBLIC_NAMES[code]}`" if is_link else f"``{code}``"
    return markup + ("\\ " + match[2] if match[2] else "")


def convert_backticks(app, what, name, value, options, lines):
    """Docstrings mark code as Markdown does."""
    text = re.sub(r"(?<![`\w:])`([^`]+)`(\w?)", code_as_rst, "\n".join(lines))
    lines[:] = text.split("\n")


def skip_tuple_fields(app, what, name, value, skip, options):
    """The class's own docstring describes them."""
    is_field = type(value).__name__ == "_tuplegetter"
    return True if is_field else None


def name_defaults(app, what, name, value, options, signature, returns):
    """Show a default that is a class or a function by its name."""
    pattern = r"<class '[\w.]*?(\w+)'>|<built-in method (\w+) of [^>]*>"
    return signature and re.sub(pattern, r"\1\2", signature), returns


def setup(app):
    app.connect("autodoc-process-signature", name_defaults)
    app.connect("autodoc-process-docstring", convert_backticks, priority=600)  # after napoleon
    app.connect("autodoc-skip-member", skip_tuple_fields)
