"""The import hook of `opkiln run` and `opkiln enable`."""
