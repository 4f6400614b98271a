# `make site` copies the manual and the files that it links to into build/manual, and builds it.
site_name: fused_ops
docs_dir: build/manual
site_dir: build/site
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # The docstrings are read from the source, so nothing is compiled.
            heading_level: 3
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - README.md
  - Getting started:
      - docs/install.md
      - docs/patch.md
      - docs/recipes.md
      - docs/lora.md
      - docs/graphs.md
      - docs/migrating.md
  - Operators:
      - docs/operators.md
      - docs/linear.md
      - docs/experts.md
      - docs/norms.md
      - docs/linear_attention.md
      - docs/losses.md
      - docs/api.md
  - What to rely on:
      - docs/guarantees.md
      - docs/accuracy.md
      - docs/benchmarks.md
      - docs/tools.md
      - docs/distributed.md
      - docs/deployment.md
      - CHANGELOG.md
  - For developers:
      - docs/architecture.md
      - docs/linear_kernel.md
      - docs/development.md
