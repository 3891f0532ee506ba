# The router of kubernetes/router.yaml.
FROM python:3.11-slim
RUN pip install --no-cache-dir smg==1.13.0
USER 1000
ENTRYPOINT ["smg", "launch"]
