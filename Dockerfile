# The image of the workers, the API and the dashboard.
# For agents of your own: docker build --build-context app=FOLDER .
FROM scratch AS app
COPY examples /

FROM python:3.11.13-slim-bookworm
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
COPY pyproject.toml README.md constraints.txt /src/
COPY papayya /src/papayya
RUN pip install --constraint /src/constraints.txt "/src[all]" && useradd --create-home --uid 10001 papayya
WORKDIR /app
COPY --from=app --chown=papayya / /app
RUN chown papayya /app && if [ -f requirements.txt ]; then pip install --requirement requirements.txt; fi
USER 10001
ENTRYPOINT ["papayya"]
