"""The nginx gateway: all that a hospital can reach. The SuperLink's one port also serves its control API, which has no
authentication."""

from silotune.deploy.certificates import CA, CERTIFICATE, KEY
from silotune.schema.deployment import Coordinator

FLEET_CALLS = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "get-run",
    "get-fab",
    "push-object",
    "pull-object",
    "confirm-message-received",
)


def nginx_conf(coordinator: Coordinator) -> str:
    upstream = f"https://127.0.0.1:{coordinator.control_port}"
    extras = {"send-node-heartbeat": " proxy_intercept_errors on; error_page 500 = @again;"}
    calls = "\n".join(
        f"        location = {path} {{ limit_except POST {{ deny all; }} proxy_pass {upstream}{path}?;{extra} }}"
        for path, extra in ((f"/v1/fleet/{call}", extras.get(call, "")) for call in FLEET_CALLS)
    )
    scratch = "\n".join(f"    {kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"""\
# Written by `silotune federation init`, and again by `renew`.
daemon off;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 4096; }}

http {{
    access_log off;
    server_tokens off;
{scratch}

    server {{
        listen {coordinator.listen} ssl;
        ssl_certificate {CERTIFICATE};
        ssl_certificate_key {KEY};
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_ciphers ECDHE+AESGCM:ECDHE+CHACHA20;

        # Flower sends tensors in chunks of 5 MiB. Nothing is buffered on disk.
        client_max_body_size 16m;
        proxy_request_buffering off;
        proxy_max_temp_file_size 0;
        proxy_http_version 1.1;
        proxy_ssl_verify on;
        proxy_ssl_name localhost;
        proxy_ssl_trusted_certificate {CA};

        # Each call is matched whole and passed on under a fixed path, so no spelling of a path reaches anything else.
{calls}
        # A stock SuperNode repeats a heartbeat after a 503. After a 500 it never sends another.
        location @again {{ return 503; }}
        location = /health {{ return 204; }}
        location / {{ return 404; }}
    }}
}}
"""
