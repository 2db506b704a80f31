# The shim alone, for use in front of vLLM: no torch and no GPU. docs/deploy.md shows how to run it.
FROM python:3.12-slim AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/oneletter \
 && /opt/oneletter/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.12-slim
COPY --from=build /opt/oneletter /opt/oneletter
ENV PATH=/opt/oneletter/bin:$PATH PYTHONUNBUFFERED=1
USER 65534:65534
# It listens on loopback unless told otherwise. Behind a published port, set SHIM_HOST=0.0.0.0 and SHIM_API_KEY.
EXPOSE 8009
ENTRYPOINT ["oneletter"]
CMD ["serve"]
