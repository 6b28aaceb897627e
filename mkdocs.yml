site_name: ckpd_fast
site_dir: build/site
strict: true
# So that the built pages also open from disk, with no server.
use_directory_urls: false
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - admonition
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Arguments of one shape share a line, as in `u, delta, z`.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            extensions: [docs/doctests.py]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - Guides:
      - patch.md
      - adapters.md
      - stacks.md
      - ops.md
      - int8.md
      - profiling.md
      - tuning.md
      - own-data.md
      - images.md
      - extending.md
  - Results:
      - benchmarks.md
      - forgetting.md
      - photos.md
      - experiments.md
      - claims.md
      - benchmark-cases.md
  - Reference:
      - reference.md
      - commands.md
      - settings.md
      - method.md
      - decomposition.md
      - glossary.md
      - changelog.md
  - Development:
      - architecture.md
      - contributing.md
