name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"  # Each Monday, so that a new release of torch or transformers is tried.

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
      - run: make docs
      - run: make test

  oldest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Only the benchmarks use x-transformers, which needs a newer torch.
      - run: >
          sed -i 's/^torch==.*/torch==2.6.0/; s/^transformers==.*/transformers==5.4.0/;
          /^x-transformers/d' requirements-dev.txt
      - run: make test

  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      # A pinned library may have no release for the newest Python or torch.
      - run: sed -i 's/==.*//' requirements-dev.txt
      - run: make test
      - run: make test-weekly
        if: ${{ github.event_name == 'schedule' && !cancelled() }}
      - run: make audit
        if: ${{ !cancelled() }}
