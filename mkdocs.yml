# `make docs` builds the site. Any warning fails the build.
site_name: Shardstep
site_description: Parameter-server training for PyTorch, with the weights that DDP would give
site_dir: build/site
strict: true
# So that the links also work when the site is opened from the disk.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - .ci/root_links.py

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      # GitHub's rule for anchors, so that one link works there and on the site.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [worker/python]
          options:
            # Reads the sources and _core.pyi, and so needs neither torch nor a build.
            allow_inspection: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_", "!^extra_repr$"]
            group_by_category: false
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            scoped_crossrefs: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/port-a-ddp-script.md
      - guides/trainer-and-lightning.md
      - guides/spot-instances.md
      - guides/slow-links.md
      - guides/large-embeddings.md
      - guides/run-a-cluster.md
  - Reference:
      - API:
          - reference/python.md
          - reference/settings.md
          - reference/errors.md
          - reference/cpp.md
      - Training:
          - reference/differences-from-ddp.md
          - reference/backend.md
          - reference/frameworks.md
          - reference/elastic.md
          - reference/asynchronous.md
          - reference/local-steps.md
          - reference/embeddings.md
          - reference/remote-modules.md
          - reference/checkpoints.md
          - reference/transport.md
          - reference/gpu.md
          - reference/troubleshooting.md
      - Operations:
          - reference/install.md
          - reference/commands.md
          - reference/shardstep-ckpt.md
          - reference/server.md
          - reference/monitoring.md
          - reference/deployment.md
          - reference/fault-tolerance.md
          - reference/replicas.md
          - reference/checkpoint-format.md
          - reference/doctor.md
      - reference/glossary.md
  - Performance: performance.md
  - Architecture: architecture.md
  - Building and testing: development.md
