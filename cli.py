"""The univbd-onnx command, from a checkout."""

from univbd_onnx.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
