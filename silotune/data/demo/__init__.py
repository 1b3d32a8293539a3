"""The demo's synthetic clinics."""
