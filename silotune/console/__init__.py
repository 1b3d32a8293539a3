"""The privacy officer's web page, served on the site's own machine."""
