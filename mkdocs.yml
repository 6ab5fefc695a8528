site_name: fastcl
site_description: Continual learning for PyTorch, on native kernels
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [scripts/manual/site.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from elsewhere.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - navigation.indexes
    - search.highlight
    - toc.follow
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: README.md
  - Guides:
      - docs/guide/install.md
      - docs/guide/sensor.md
      - docs/guide/media.md
      - docs/guide/fleet.md
      - docs/guide/training-loop.md
      - docs/guide/language-model.md
      - docs/guide/many-gpus.md
      - docs/guide/gim.md
      - docs/guide/comparing.md
      - docs/guide/own-method.md
  - Reference:
      - docs/reference/commands.md
      - Python:
          - docs/reference/python/README.md
          - docs/reference/python/fastcl.estimators.md
          - docs/reference/python/fastcl.strategies.md
          - docs/reference/python/fastcl.huggingface.md
          - docs/reference/python/fastcl.lightning.md
          - docs/reference/python/fastcl.nn.md
          - docs/reference/python/fastcl.ops.md
          - docs/reference/python/fastcl.metrics.md
          - docs/reference/python/fastcl.data.md
          - docs/reference/python/fastcl.experiments.md
          - docs/reference/python/fastcl.cli.md
          - docs/reference/python/fastcl.md
      - docs/reference/data-files.md
      - docs/reference/file-formats.md
      - docs/reference/classifiers.md
      - docs/reference/evaluating.md
      - docs/reference/media.md
      - docs/reference/c-code.md
      - docs/reference/strategies.md
      - docs/reference/batch-formats.md
      - docs/reference/trainers.md
      - docs/reference/distributed.md
      - docs/reference/experiments.md
      - docs/reference/kernels.md
      - docs/reference/cuda.md
  - Background:
      - docs/background/analytic-classifier.md
      - docs/background/strategies.md
      - docs/background/gim.md
      - docs/background/classifier-results.md
      - docs/background/results.md
      - docs/background/performance.md
      - docs/background/tested.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - bench/README.md
      - csrc/README.md
