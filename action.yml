name: univbd-onnx
description: Scan ONNX image classifiers for backdoors, and fail the job unless none is detected.
inputs:
  paths:
    description: Files, folders, hf://owner/name[@revision] or models:/name/version, one a line.
    required: true
  config:
    description: A TOML policy file.
    default: ""
  extras:
    description: Optional extras to install, such as hf,mlflow.
    default: ""
outputs:
  status:
    description: 0 not detected, 1 suspected, 2 error, 3 inconclusive.
    value: ${{ steps.scan.outputs.status }}
  reports:
    description: The folder that holds report.json, report.sarif, report.xml and report.html.
    value: ${{ runner.temp }}/univbd-onnx/reports
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/univbd-onnx/venv"
        "$RUNNER_TEMP/univbd-onnx/venv/bin/pip" install -q "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
    - uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/univbd-onnx/cache
        key: univbd-onnx-${{ github.run_id }}-${{ github.run_attempt }}-${{ github.job }}
        restore-keys: univbd-onnx-
    - id: scan
      name: Scan
      shell: bash
      env:
        PATHS: ${{ inputs.paths }}
        CONFIG: ${{ inputs.config }}
      run: |
        top="$RUNNER_TEMP/univbd-onnx"
        mkdir -p "$top/reports"
        mapfile -t paths < <(sed -e 's/^[[:space:]]*//' -e 's/[[:space:]]*$//' -e '/^$/d' <<< "$PATHS")
        status=0
        "$top/venv/bin/univbd-onnx" scan ${CONFIG:+--config "$CONFIG"} --cache-dir "$top/cache" \
          -o "$top/reports/report.json" -o "$top/reports/report.sarif" \
          -o "$top/reports/report.xml" -o "$top/reports/report.html" -- "${paths[@]}" || status=$?
        echo "status=$status" >> "$GITHUB_OUTPUT"
        exit "$status"
    - if: always()
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/univbd-onnx/cache
        key: univbd-onnx-${{ github.run_id }}-${{ github.run_attempt }}-${{ github.job }}
