site_name: btprep
site_description: Train and backtest trading agents on price bars
strict: true
use_directory_urls: false  # so that the site opens from a folder, with no server
exclude_docs: /scripts/
hooks: [docs/scripts/hooks.py]
watch: [README.md, CHANGELOG.md, btprep]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, so that the site fetches nothing
  navigation_depth: 3
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: { noclasses: true, pygments_style: friendly }
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/scripts/reference.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # tests/test_docstrings.py checks them, against the true signatures
            docstring_section_style: list
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            group_by_category: false
            show_source: false
            show_overloads: false
            separate_signature: true

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Policies and encoders: guides/policy.md
      - A book of futures: guides/futures.md
      - Monthly stock selection: guides/stocks.md
      - Run the notebooks: guides/notebooks.md
      - Coming from btgym: btgym.md
  - Data and models:
      - Commands: commands.md
      - Price data: data.md
      - Synthetic markets: synthetic.md
      - Layers and expressions: layers.md
      - Policies: policies.md
      - Strategies: strategies.md
      - Training: training.md
      - Learners: learners.md
  - Trading:
      - Market: market.md
      - Instruments and costs: instruments.md
      - Portfolios: portfolios.md
      - Orders: orders.md
      - Judging a result: judging.md
      - Walk-forward and sweeps: sweeps.md
      - Live trading: live.md
  - Tools:
      - Gymnasium environments: environments.md
      - Replay: replay.md
      - Profiling: profiling.md
      - Glossary: glossary.md
  - API:
      - api/index.md
      - api/agent.md
      - api/data.md
      - api/market.md
      - api/policies.md
      - api/learners.md
      - api/results.md
      - api/live.md
      - api/sweeps.md
      - api/layers.md
      - api/replay.md
      - api/profiling.md
  - Design:
      - Architecture: architecture.md
      - Performance: performance.md
  - Changelog: changelog.md
