from univbd_onnx.cli.main import main

raise SystemExit(main())
