# From the repository's root: docker build -f deploy/docker/router.Dockerfile -t demask-router:0.1.0 .
FROM python:3.11-slim-trixie

RUN useradd --uid 10001 --user-group --no-create-home demask

ENV PATH=/opt/demask/bin:$PATH
WORKDIR /opt/source
COPY pyproject.toml .
# --group needs pip 25.1.
# hadolint ignore=DL3013
RUN python3 -m venv /opt/demask \
    && pip install --no-cache-dir 'pip>=25.1' \
    && pip install --no-cache-dir --group router --group otel
COPY . .
RUN pip install --no-cache-dir --no-deps .

WORKDIR /
USER 10001:10001
ENV DEMASK_HOST=0.0.0.0
EXPOSE 50051
ENTRYPOINT ["demask"]
CMD ["router"]
