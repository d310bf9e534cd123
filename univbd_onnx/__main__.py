from univbd_onnx.cli import main

raise SystemExit(main())
