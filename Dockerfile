# PyPI's torch brings its own CUDA libraries, so the host needs only a driver and the NVIDIA container toolkit.
FROM python:3.12-slim
# torch.compile needs a compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home worldsvc && install -d -o worldsvc /data
WORKDIR /source

# The dependencies take gigabytes, so they have a layer that a change of the source leaves alone.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['ray'], sep='\n')" > /tmp/requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement /tmp/requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps .

USER worldsvc
WORKDIR /data
ENV HF_HOME=/data/hub WORLDSVC_STATE_DIR=/data/state WORLDSVC_HOST=0.0.0.0
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["worldsvc", "serve"]
