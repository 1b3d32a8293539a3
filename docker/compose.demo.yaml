# A whole federation on one machine, with three synthetic clinics.
services:
  superlink:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [env, -C, coordinator/superlink, flower-superlink, --host, 127.0.0.1, --port, '8000', --database, state.db,
      --ssl-ca-certfile, ca.crt, --ssl-certfile, tls.crt, --ssl-keyfile, tls.key, --enable-supernode-auth, --isolation,
      process, --disable-runtime-dependency-installation, --superexec-auth-secret-file, exec.secret]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1'}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, env, -C, coordinator/superlink, curl, --fail, --silent, --noproxy, '*', --cacert, ca.crt, 'https://127.0.0.1:8000/health']
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    network_mode: host
    depends_on:
      setup: {condition: service_completed_successfully}
    volumes: ['demo:/work', 'models:/cache']
  serverapp:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [env, -C, coordinator/serverapp, flower-superexec, --runtime-api-address, '127.0.0.1:8000', --root-certificates,
      ca.crt, --superexec-auth-secret-file, exec.secret]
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
      test: [CMD, env, -C, coordinator/serverapp, curl, --fail, --silent, --noproxy, '*', --cacert, ca.crt, 'https://127.0.0.1:8000/health']
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    volumes: ['demo:/work', 'models:/cache']
    network_mode: host
    depends_on:
      setup: {condition: service_completed_successfully}
      superlink: {condition: service_healthy}
  gateway:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [env, -C, coordinator/gateway, nginx, -p, ., -c, nginx.conf, -e, stderr]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1'}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, env, -C, coordinator/gateway, curl, --fail, --silent, --noproxy, '*', --cacert, ca.crt, --connect-to,
        '::127.0.0.1:8443', 'https://127.0.0.1:8443/health']
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    network_mode: host
    depends_on:
      setup: {condition: service_completed_successfully}
      superlink: {condition: service_healthy}
    volumes: ['demo:/work', 'models:/cache']
  north:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [env, -C, north, silotune, site, start]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1', HF_TOKEN: null, HF_HUB_OFFLINE: null,
      HF_ENDPOINT: null, HTTPS_PROXY: null, https_proxy: null, NO_PROXY: 127.0.0.1, no_proxy: 127.0.0.1}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, env, -C, north, silotune, site, status]
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    depends_on:
      setup: {condition: service_completed_successfully}
    network_mode: host
    volumes: ['demo:/work', 'models:/cache']
  harbour:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [env, -C, harbour, silotune, site, start]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1', HF_TOKEN: null, HF_HUB_OFFLINE: null,
      HF_ENDPOINT: null, HTTPS_PROXY: null, https_proxy: null, NO_PROXY: 127.0.0.1, no_proxy: 127.0.0.1}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, env, -C, harbour, silotune, site, status]
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    depends_on:
      setup: {condition: service_completed_successfully}
    network_mode: host
    volumes: ['demo:/work', 'models:/cache']
  valley:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [env, -C, valley, silotune, site, start]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1', HF_TOKEN: null, HF_HUB_OFFLINE: null,
      HF_ENDPOINT: null, HTTPS_PROXY: null, https_proxy: null, NO_PROXY: 127.0.0.1, no_proxy: 127.0.0.1}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, env, -C, valley, silotune, site, status]
      interval: 15s
      timeout: 10s
      start_period: 60s
    logging: {driver: local}
    depends_on:
      setup: {condition: service_completed_successfully}
    network_mode: host
    volumes: ['demo:/work', 'models:/cache']
  setup:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [silotune, federation, demo, .]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1', HF_TOKEN: null, HF_HUB_OFFLINE: null,
      HF_ENDPOINT: null, HTTPS_PROXY: null, https_proxy: null, NO_PROXY: 127.0.0.1, no_proxy: 127.0.0.1}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: 'no'
    stop_grace_period: 30s
    healthcheck: {disable: true}
    logging: {driver: local}
    build: {context: .., dockerfile: docker/Dockerfile}
    network_mode: host
    volumes: ['demo:/work', 'models:/cache']
  operator:
    image: ${SILOTUNE_IMAGE:-silotune:0.2.0}
    pull_policy: never
    command: [sh, -c, cd coordinator && silotune federation admit ../*/card.toml && silotune federation submit ../data/job.toml]
    working_dir: /work
    user: 10001:10001
    environment: {FLWR_TELEMETRY_ENABLED: '0', FLWR_DISABLE_UPDATE_CHECK: '1', HF_TOKEN: null, HF_HUB_OFFLINE: null,
      HF_ENDPOINT: null, HTTPS_PROXY: null, https_proxy: null, NO_PROXY: 127.0.0.1, no_proxy: 127.0.0.1}
    init: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: 'no'
    stop_grace_period: 30s
    healthcheck: {disable: true}
    logging: {driver: local}
    depends_on:
      setup: {condition: service_completed_successfully}
      superlink: {condition: service_healthy}
    network_mode: host
    volumes: ['demo:/work', 'models:/cache']
volumes:
  demo: {}
  models: {}
