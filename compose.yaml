# See docs/deployment.md. Copy .env.example to .env, fill it in, and run: docker compose up --build --wait
name: papayya

x-password: &password ${POSTGRES_PASSWORD:?Copy .env.example to .env, and fill it in}

x-postgres: &postgres
  restart: unless-stopped
  shm_size: 1gb
  healthcheck:
    # Over TCP, since the server that a new volume is set up with listens only on a socket.
    test: [CMD-SHELL, pg_isready --host 127.0.0.1 --username "$$POSTGRES_USER"]
    interval: 5s
    retries: 30

x-papayya: &papayya
  build:
    context: .
    additional_contexts:
      app: ${APP_FOLDER:-./examples}
  init: true
  restart: unless-stopped
  stop_grace_period: 5m # Steps in flight finish and are recorded first.
  env_file:
    - path: .env
      required: false
  environment:
    TEMPORAL_ADDRESS: temporal:7233
    TEMPORAL_NAMESPACE: papayya
    PAPAYYA_DATABASE_URL: postgresql://papayya:${POSTGRES_PASSWORD}@postgres:5432/papayya
    PAPAYYA_API_KEY: ${PAPAYYA_API_KEY:?Copy .env.example to .env, and fill it in}
    PAPAYYA_TEMPORAL_UI: ${PAPAYYA_TEMPORAL_UI:-http://localhost:${HOST_PORT_TEMPORAL_UI:-18233}}
    PAPAYYA_DASHBOARD_URL: ${PAPAYYA_DASHBOARD_URL:-http://127.0.0.1:${HOST_PORT_DASHBOARD:-8765}}
    PAPAYYA_LOG_FORMAT: json
  depends_on:
    postgres: {condition: service_healthy}
    temporal-namespace: {condition: service_completed_successfully}

services:
  postgres:
    <<: *postgres
    image: pgvector/pgvector:0.8.7-pg17
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: papayya
      POSTGRES_PASSWORD: *password
    ports: ["127.0.0.1:${HOST_PORT_POSTGRES:-5432}:5432"]
    volumes: ["ledger:/var/lib/postgresql/data"]

  temporal-postgres:
    <<: *postgres
    image: postgres:17.6
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: *password
    volumes: ["temporal:/var/lib/postgresql/data"]

  temporal-schema:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /deploy/temporal-schema.sh]
    environment:
      SQL_PASSWORD: *password
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      temporal-postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: 5432
      POSTGRES_SEEDS: temporal-postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *password
      NUM_HISTORY_SHARDS: 64 # It can never be changed.
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /deploy/temporal.yaml
    ports: ["127.0.0.1:${HOST_PORT_TEMPORAL:-17233}:7233"]
    volumes: ["./deploy:/deploy:ro"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 5s
      retries: 30
    depends_on:
      temporal-schema: {condition: service_completed_successfully}

  temporal-namespace:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /deploy/temporal-namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NAMESPACE: papayya
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      temporal: {condition: service_healthy}

  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DEFAULT_NAMESPACE: papayya
    ports: ["127.0.0.1:${HOST_PORT_TEMPORAL_UI:-18233}:8080"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "8080"]
      interval: 5s
      retries: 30
    depends_on:
      temporal-namespace: {condition: service_completed_successfully}

  worker:
    <<: *papayya
    command: [worker, "${APP:-refunds.py}", --metrics, "0.0.0.0:9464"]
    deploy: {replicas: 2}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/metrics')"]
      interval: 10s
      start_period: 1m

  api:
    <<: *papayya
    command: [serve, "${APP:-refunds.py}", --host, 0.0.0.0, --port, "8000", --metrics, "0.0.0.0:9464"]
    ports: ["127.0.0.1:${HOST_PORT_API:-8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 1m

  dashboard:
    <<: *papayya
    command: [ui, --host, 0.0.0.0, --port, "8765"]
    ports: ["127.0.0.1:${HOST_PORT_DASHBOARD:-8765}:8765"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8765/icon.svg')"]
      interval: 10s
      start_period: 1m

volumes:
  ledger:
  temporal:
