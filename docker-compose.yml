# docker compose up --detach --scale depth=3
# docker compose exec gateway cat /secrets/api_key
name: rilievo

x-confined: &confined
  user: "999:999"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [inside]
  restart: unless-stopped

x-healthy: &healthy
  condition: service_healthy

x-secrets-written: &secrets-written
  secrets:
    condition: service_completed_successfully

# Without this policy, `up` reuses the images of the previous release. With an unchanged checkout the build is cached.
x-built: &built
  <<: *confined
  build:
    context: .
    args:
      RILIEVO_EMBEDDING_URL: ${RILIEVO_EMBEDDING_URL:-}
  pull_policy: build

x-service: &service
  <<: *built
  volumes: ["secrets:/secrets:ro"]
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/healthz')"]
    interval: 10s
    timeout: 5s
    start_period: 5m

# An empty variable selects the setting's default.
x-settings: &settings
  RILIEVO_SECRETS_DIR: /secrets
  RILIEVO_LOG_LEVEL: ${RILIEVO_LOG_LEVEL:-}

x-database: &database
  <<: *settings
  RILIEVO_DATABASE_URL: postgresql://rilievo@postgres:5432/rilievo

x-gateway-settings: &gateway-settings
  <<: *database
  RILIEVO_REDIS_URL: redis://redis:6379
  RILIEVO_DEPTH_URL: http://depth:8000
  RILIEVO_SIGNATURE_URL: http://signature:8000
  RILIEVO_FACE_TTL_S: ${RILIEVO_FACE_TTL_S:-}
  RILIEVO_JOB_TTL_S: ${RILIEVO_JOB_TTL_S:-}
  RILIEVO_TIMEOUT_S: ${RILIEVO_TIMEOUT_S:-}

services:
  # Generates the keys and passwords at the first start, and never overwrites them.
  secrets:
    <<: *built
    command: [rilievo, secrets]
    environment: *settings
    volumes: ["secrets:/secrets"]
    restart: "no"

  gateway:
    <<: *service
    command: [rilievo, serve, --role, gateway, --host, 0.0.0.0]
    environment:
      <<: *gateway-settings
      RILIEVO_API_KEY: ${RILIEVO_API_KEY:-}
      RILIEVO_RATE_PER_MINUTE: ${RILIEVO_RATE_PER_MINUTE:-}
      RILIEVO_CORS_ORIGINS: ${RILIEVO_CORS_ORIGINS:-}
    ports: ["127.0.0.1:${RILIEVO_PORT:-8000}:8000"]
    networks: [inside, outside]
    depends_on:
      <<: *secrets-written
      postgres: *healthy
      redis: *healthy
      depth: *healthy
      signature: *healthy

  depth:
    <<: *service
    command: [rilievo, serve, --role, depth, --host, 0.0.0.0]
    environment: *settings
    depends_on: *secrets-written

  signature:
    <<: *service
    command: [rilievo, serve, --role, signature, --host, 0.0.0.0]
    environment: *database
    depends_on:
      <<: *secrets-written
      postgres: *healthy

  worker:
    <<: *service
    command: [rilievo, serve, --role, worker, --host, 0.0.0.0]
    environment: *gateway-settings
    depends_on:
      <<: *secrets-written
      postgres: *healthy

  # Valkey is the open-source fork of Redis.
  # It is only a cache: snapshots, the append-only file and swap are disabled, so it writes nothing to disk.
  redis:
    <<: *confined
    image: valkey/valkey:9.1
    command: [valkey-server, /secrets/redis.conf, --bind, 0.0.0.0, --save, "", --appendonly, "no",
              --maxmemory, 512mb, --maxmemory-policy, allkeys-lru]
    mem_limit: 1g
    memswap_limit: 1g
    volumes: ["secrets:/secrets:ro"]
    tmpfs: [/data]
    healthcheck:
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/redis_password) valkey-cli -h 127.0.0.1 ping | grep -q PONG"]
      interval: 5s
    depends_on: *secrets-written

  postgres:
    <<: *confined
    image: postgres:17-bookworm
    command: [postgres, -c, listen_addresses=0.0.0.0]
    environment:
      POSTGRES_USER: rilievo
      POSTGRES_DB: rilievo
      POSTGRES_PASSWORD_FILE: /secrets/database_password
    volumes: ["secrets:/secrets:ro", "database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, rilievo]
      interval: 5s
      start_period: 1m
    depends_on: *secrets-written

networks:
  inside:
    internal: true
  outside:

volumes:
  secrets:
  database:
