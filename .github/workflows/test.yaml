name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ./dev ${{ matrix.arguments }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        arguments: [test, test --kind]
    steps:
      - uses: actions/checkout@v4
        with:
          # ./dev compat needs the released commit.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install stable --profile minimal --component clippy,rustfmt && rustup default stable
      - run: sudo -E env PATH="$PATH" ./dev ${{ matrix.arguments }}
      - if: failure()
        run: sudo tar -czf logs.tar.gz --ignore-failed-read -C .dev cluster-run.logs cluster-2-run.logs
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: cluster-logs-${{ strategy.job-index }}
          path: logs.tar.gz
