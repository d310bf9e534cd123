name: univbd-onnx
description: Scan image classifiers for backdoors, and fail the job unless none is detected.
inputs:
  paths:
    description: Files, folders, hf://owner/name[@revision], models:/name/version or runs:/id, one a line.
    required: true
  config:
    description: A TOML policy file.
    default: ""
  extras:
    description: Optional extras to install, such as export,tensorflow,mlflow.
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
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        venv="$RUNNER_TEMP/univbd-onnx/venv"
        "$PYTHON" -I -m venv "$venv"
        programs="$venv/bin"
        [ -d "$programs" ] || programs="$venv/Scripts" # Windows
        "$programs/python" -I -m pip install -q "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
    - uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/univbd-onnx/cache
        key: univbd-onnx-${{ runner.os }}-${{ github.run_id }}-${{ github.run_attempt }}-${{ github.job }}
        restore-keys: univbd-onnx-${{ runner.os }}-
    - id: scan
      name: Scan
      shell: bash
      env:
        PATHS: ${{ inputs.paths }}
        CONFIG: ${{ inputs.config }}
        MSYS2_ARG_CONV_EXCL: "*" # or bash on Windows would rewrite models:/name/1 as a list of paths
      run: |
        top="$RUNNER_TEMP/univbd-onnx"
        mkdir -p "$top/reports"
        programs="$top/venv/bin"
        [ -d "$programs" ] || programs="$top/venv/Scripts" # Windows
        paths=()
        while read -r path; do # macOS has bash 3.2
          if [ -n "$path" ]; then paths+=("$path"); fi
        done <<< "$(tr -d '\r' <<< "$PATHS")"
        status=0
        "$programs/univbd-onnx" scan ${CONFIG:+--config "$CONFIG"} --cache-dir "$top/cache" \
          -o "$top/reports/report.json" -o "$top/reports/report.sarif" \
          -o "$top/reports/report.xml" -o "$top/reports/report.html" -- "${paths[@]}" || status=$?
        echo "status=$status" >> "$GITHUB_OUTPUT"
        exit "$status"
    - if: always()
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/univbd-onnx/cache
        key: univbd-onnx-${{ runner.os }}-${{ github.run_id }}-${{ github.run_attempt }}-${{ github.job }}
