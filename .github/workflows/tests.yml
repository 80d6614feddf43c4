name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

# The real recordings are not on these runners. With CI set, a test that skips for want of them
# would fail, so each test step unsets it.
jobs:
  linux:
    name: Linux, Python ${{ matrix.python }}, ${{ matrix.name }} requirements
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: oldest
            python: "3.10"
            constraints: >-
              torch==2.5 numpy==1.26 soundfile==0.13 soxr==0.4 av==17.1 rich==13
              torchaudio==2.5.* pyarrow<26
          - name: newest
            python: "3.14"
            constraints: ""
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Choose the versions
        env:
          CONSTRAINTS: ${{ matrix.constraints }}
        run: |
          tr ' ' '\n' <<<"$CONSTRAINTS" >"$RUNNER_TEMP/constraints.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/constraints.txt" >>"$GITHUB_ENV"
      - name: Let tests mount their own /dev/shm
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: The README's core tests
        run: |
          unset CI
          tests=$(grep -m 1 '^python3 -m venv .*pytest' README.md)
          bash -c "$tests"
      - name: The README's integration tests
        run: |
          unset CI
          tests=$(grep -m 1 'pytest.* -m integration$' README.md)
          bash -c "$tests"

  core:
    name: Core tests on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    env:
      PYTHONUTF8: "1"
    steps:
      - name: Keep the stored files' line endings
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e ".[test]"
      - name: The core tests, but for those marked fork or linux
        run: |
          unset CI
          python -m pytest -n 2
