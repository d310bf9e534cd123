#!/bin/sh
# Usage: triton-publish.sh STAGING LIVE. The staged repository is copied to the served one only if every model passes.
set -e
univbd-onnx scan "$1" --config policy.toml -o report.html
cp -RL "$1/." "$2"
