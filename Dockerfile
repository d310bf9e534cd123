# A CPU-only image. Add extras with, for example: docker build --build-arg EXTRAS=export,tensorflow .
FROM mambaorg/micromamba:2
ARG EXTRAS=""
ARG MAMBA_DOCKERFILE_ACTIVATE=1
RUN micromamba install -y -n base --override-channels -c conda-forge python=3.12 'pytorch=*=cpu_generic*' torchvision pip \
    && micromamba clean -y --all
COPY --chown=$MAMBA_USER:$MAMBA_USER . /tmp/source
RUN pip install --no-cache-dir --no-compile "/tmp/source${EXTRAS:+[$EXTRAS]}" \
    && pip uninstall -y onnxruntime-gpu \
    && pip install --no-cache-dir onnxruntime
WORKDIR /models
ENTRYPOINT ["/usr/local/bin/_entrypoint.sh", "univbd-onnx"]
CMD ["--help"]
