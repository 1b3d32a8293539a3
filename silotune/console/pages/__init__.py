"""One module for each tab of the console. A page reads the site's records, and acts only through `Hospital`."""
