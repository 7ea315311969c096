name: Book

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: book-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          # The first is Colab's. The last is the default, and builds the book.
          python-version: |
            3.13
            3.11
          cache: pip
          cache-dependency-path: requirements*.txt
      - name: Keep the model between runs
        uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: model-${{ hashFiles('requirements.txt') }}
          restore-keys: model-
      - name: Make room for two builds of PyTorch with their CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Point the Colab and repository buttons at this repository
        run: |
          make repository URL="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          # Colab opens the committed notebooks, which this run does not change.
          if ! git diff --quiet; then
            echo "::warning::On Colab the chapters will not install from this repository until you run 'make repository URL=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY' and commit the result."
          fi
      - name: Test, build and check in a browser
        run: .ci/run test-all
      - name: Print the book
        run: |
          make pdf
          cp _build/turboquant.pdf _build/html/
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html

  publish:
    if: github.ref == 'refs/heads/main'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
