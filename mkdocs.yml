site_name: nearbound
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Vectors:
      - searching.md
      - approximate.md
      - filters.md
      - changing-and-saving.md
      - sparse.md
      - forest.md
  - Tasks:
      - documents.md
      - duplicates.md
      - recommendations.md
      - clustering.md
      - reducing.md
      - bounds.md
      - report.md
  - Scale:
      - large.md
      - ray.md
      - gpu.md
      - serving.md
  - Other tools:
      - command-line.md
      - annoy.md
      - integrations.md
  - Studies:
      - iris.md
      - ts-ss.md
  - Reference:
      - api.md
      - limits.md
      - benchmarks.md
      - paths.md
      - file-format.md
      - architecture.md
