# A hospital. It listens on no port. The ledger is in ./state, which `docker compose down -v` leaves alone.
services:
  site:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [silotune, site, start]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1'}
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
    - .:/work:ro
    - ./state:/work/state
    - models:/cache
    - {type: bind, source: /srv/exports, target: /srv/exports, read_only: true}
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]
volumes:
  models: {}
