title: "TurboQuant: an executable book"
author: The TurboQuant book's authors
copyright: "2026"

repository:
  # `make repository URL=...` writes this. The Colab and repository buttons appear once it is set.
  url: ""
  branch: main

exclude_patterns: [".*"]

execute:
  execute_notebooks: force
  timeout: 900
  show_tb: true
  stderr_output: warn

html:
  # Where the site is published, for the links in downloads. Empty means the repository's GitHub Pages, if any.
  baseurl: ""
  favicon: book/_static/favicon.svg

parse:
  myst_enable_extensions: [colon_fence, dollarmath, linkify]

sphinx:
  extra_extensions:
    - sphinx.ext.autodoc
    - sphinx.ext.napoleon
    - sphinx-mathjax-offline
  local_extensions:
    book_downloads: book/_ext
    book_site: book/_ext
    book_slides: book/_ext
    book_links: book/_ext
    book_search: book/_ext
  # Without this, html_theme_options below would replace the repository's settings.
  recursive_update: true
  config:
    # A "*" stops at a slash, so the unfinished labs in notebooks/labs are neither built nor executed.
    include_patterns: ["book/*.md", "notebooks/*.ipynb"]
    # A part of _toc.yml may be empty. A page that is in no part is still an error.
    suppress_warnings: [etoc.glob, myst.domains]
    html_static_path: [book/_static]
    html_css_files: [book.css]
    html_js_files: [book.js]
    html_context:
      default_mode: auto # light or dark, as the reader's system is
    html_theme_options:
      navbar_persistent: [] # the phone menu does not open otherwise
    myst_dmath_double_inline: true
    myst_heading_anchors: 3
    myst_linkify_fuzzy_links: false # or "layout.py" would link to Paraguay
    # A widget is dead without a kernel, so the page shows its text and fetches no script for it.
    nb_ipywidgets_js: {}
    nb_mime_priority_overrides: [[html, application/vnd.jupyter.widget-view+json, null]]
    nb_merge_streams: true
    nb_render_markdown_format: myst
    default_role: literal # docstrings mark code with single backticks
    napoleon_numpy_docstring: false
    autodoc_member_order: bysource
    autodoc_typehints: none # a link to torch's types would need its documentation at build time
