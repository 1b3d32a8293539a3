# The coordinator. On the host's network, the SuperLink listens on 127.0.0.1 and only the gateway is public.
# Silotune rewrites this file. Put your own changes in compose.override.yaml, which Compose merges with it.
services:
  superlink:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [flower-superlink, --host, 127.0.0.1, --port, '8000', --database, state.db, --ssl-ca-certfile, ca.crt,
      --ssl-certfile, tls.crt, --ssl-keyfile, tls.key, --enable-supernode-auth, --isolation, process, --disable-runtime-dependency-installation,
      --superexec-auth-secret-file, exec.secret]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1'}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, '*', --cacert, ca.crt, 'https://127.0.0.1:8000/health']
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    network_mode: host
    volumes: ['./superlink:/work']
  serverapp:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [flower-superexec, --runtime-api-address, '127.0.0.1:8000', --root-certificates, ca.crt, --superexec-auth-secret-file,
      exec.secret]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1', SILOTUNE_RECORDS: records, HF_TOKEN: null,
      HF_HUB_OFFLINE: null, HF_ENDPOINT: null, HTTPS_PROXY: null, https_proxy: null, NO_PROXY: 127.0.0.1, no_proxy: 127.0.0.1}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, '*', --cacert, ca.crt, 'https://127.0.0.1:8000/health']
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    volumes: ['./serverapp:/work', 'models:/cache']
    network_mode: host
    depends_on:
      superlink: {condition: service_healthy}
  gateway:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [nginx, -p, ., -c, nginx.conf, -e, stderr]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1'}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, '*', --cacert, ca.crt, --connect-to, '::127.0.0.1:8443', 'https://flower.example.org:8443/health']
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    network_mode: host
    depends_on:
      superlink: {condition: service_healthy}
    volumes: ['./gateway:/work']
volumes:
  models: {}
