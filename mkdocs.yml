# `make site` builds this into build/manual.
site_name: weightsync
site_description: Moves a model's weights from an RL trainer to its inference workers
site_dir: build/manual
strict: true
# The pages then also open from a folder, with no server.
use_directory_urls: false
exclude_docs: |
  /site/*.py
  /site/*.txt
hooks: [docs/site/hooks.py]
extra_css: [site/extra.css]

theme:
  name: material
  # Otherwise every page would fetch its fonts from another site.
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      toggle: {icon: material/weather-night, name: Use dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      toggle: {icon: material/weather-sunny, name: Use light colours}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as GitHub makes, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - getting-started.md
      - concepts.md
      - support.md
      - benchmarks.md
      - CHANGELOG.md
  - Guides:
      - Engines and frameworks:
          - guides/vllm.md
          - guides/sglang.md
          - guides/trl.md
          - guides/verl.md
          - guides/your-own-engine.md
      - Models:
          - guides/fsdp.md
          - guides/megatron.md
          - guides/lora.md
          - guides/checkpoints.md
      - Clusters:
          - guides/several-hosts.md
          - guides/launchers.md
          - guides/relays.md
      - Running a job:
          - guides/shorter-pauses.md
          - guides/fewer-bytes.md
          - guides/monitoring.md
          - guides/troubleshooting.md
  - Reference:
      - Interfaces:
          - reference/installing.md
          - reference/python.md
          - reference/driver.md
          - reference/engines.md
          - reference/sources.md
          - reference/shards.md
          - reference/collectives.md
          - reference/c.md
          - reference/command-line.md
      - Behaviour:
          - reference/settings.md
          - reference/transports.md
          - reference/failures.md
          - reference/security.md
          - reference/metrics.md
  - Internals:
      - Working on the code:
          - internals/architecture.md
          - internals/building.md
          - internals/testing.md
          - internals/benchmarks.md
      - Updates:
          - internals/updates.md
          - internals/shards.md
          - internals/snapshots.md
          - internals/atomic.md
          - internals/fp8.md
          - internals/deltas.md
          - internals/command-line.md
      - Trainers and engines:
          - internals/sources.md
          - internals/megatron.md
          - internals/recorder.md
          - internals/adapters.md
      - Moving bytes:
          - internals/transports.md
          - internals/nccl.md
          - internals/rdma.md
          - internals/relay.md
          - internals/collectives.md
          - internals/security.md
      - On the wire:
          - internals/protocol.md
          - internals/protocol-shards.md
