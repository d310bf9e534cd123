name: Scan models
on: pull_request
permissions:
  contents: read
  security-events: write
jobs:
  scan:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - id: scan
        uses: ./ # in your repository: OWNER/univbd-onnx@COMMIT
        with:
          paths: models
          config: policy.toml
      - if: always() && steps.scan.outputs.status != ''
        uses: github/codeql-action/upload-sarif@v3
        with:
          sarif_file: ${{ steps.scan.outputs.reports }}/report.sarif
