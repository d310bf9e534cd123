#!/bin/sh
# Usage: mlflow-promote.sh NAME VERSION. The version becomes the champion only if the scan passes.
set -e
univbd-onnx scan "models:/$1/$2" --config policy.toml -o report.html
python -c 'import sys, mlflow; mlflow.MlflowClient().set_registered_model_alias(sys.argv[1], "champion", sys.argv[2])' "$1" "$2"
