site_name: harken
theme: readthedocs
strict: true
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/fence_doctests.py]
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
            heading_level: 3
            docstring_options: {warnings: false}
nav:
  - index.md
  - Concepts: [concepts.md, layers.md, blocks.md]
  - Tasks: [ctc.md, transducers.md, seq2seq.md, classification.md, streaming.md, transcription.md, recipes.md]
  - Training and shipping: [pytorch.md, gpu.md, inference.md, format.md, export.md]
  - Other libraries: [speechbrain.md, slp.md]
  - About: [speed.md, limits.md, architecture.md, api.md]
