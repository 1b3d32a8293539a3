# A hospital. It listens on no port. The ledger is in ./state, which `docker compose down -v` leaves alone.
# Silotune rewrites this file. Put your own changes in compose.override.yaml, which Compose merges with it.
services:
  site:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [silotune, site, start]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1', HF_TOKEN: null, HF_HUB_OFFLINE: null,
      HF_ENDPOINT: null, HTTPS_PROXY: null, https_proxy: null, NO_PROXY: null, no_proxy: null}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, silotune, site, status]
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    volumes:
    - type: bind
      source: /srv/exports/notes.csv
      target: /srv/exports/notes.csv
      read_only: true
      bind: {create_host_path: false}
    - type: bind
      source: .
      target: /work
      read_only: true
      bind: {create_host_path: false}
    - type: bind
      source: ./state
      target: /work/state
      read_only: false
      bind: {create_host_path: false}
    - models:/cache
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]
volumes:
  models: {}
