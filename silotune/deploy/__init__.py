"""Certificates, keys, compose files, and the work behind a site's and a federation's commands."""
