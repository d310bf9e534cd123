name: Scan models
on:
  pull_request:
  push:
    branches: [main, master] # the default branch, whose alerts pull requests are compared with
permissions:
  actions: read # upload-sarif needs it in a private repository
  contents: read
  security-events: write
jobs:
  scan:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - id: scan
        uses: ./ # in your repository: OWNER/univbd-onnx@COMMIT
        with:
          paths: models
          config: policy.toml
      - if: always() && steps.scan.outputs.status != ''
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: ${{ steps.scan.outputs.reports }}/report.sarif
          category: univbd-onnx
