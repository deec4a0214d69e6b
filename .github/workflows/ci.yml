name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for three environments with CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: bash .ci/run
