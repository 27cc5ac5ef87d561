"""Sphinx's settings for `make docs`. The build runs no example and needs no network."""

import gpugnok

project = "gpugnok"
release = gpugnok.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]

html_theme = "furo"
html_show_copyright = False
# Docstrings quote string values, which must stay as they are typed.
smartquotes = False
# Blocks that name no language are grammars and program output.
highlight_language = "none"
# Gives headings the anchors that they have on a Git host, so that one link works in both places.
myst_heading_anchors = 4

# The API reference has a page for each name in `gpugnok.__all__`: see _templates/package.rst.
autosummary_ignore_module_all = False
autosummary_imported_members = True
# The docstrings give the types, and write code between single backticks.
autodoc_typehints = "none"
default_role = "code"
# autodoc lists the methods already, and a docstring's own Attributes section stays as it is.
numpydoc_show_class_members = False
