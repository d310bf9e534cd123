scan-models:
  image: python:3.12
  before_script:
    - pip install -q "git+$UNIVBD_ONNX_URL" # this project's repository, pinned with @COMMIT
  script:
    - univbd-onnx scan models --config policy.toml -o report.xml -o report.html
  cache:
    key: univbd-onnx
    paths: [.univbd-cache]
    when: always
  artifacts:
    when: always
    paths: [report.html]
    reports:
      junit: report.xml
