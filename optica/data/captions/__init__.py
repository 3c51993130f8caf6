"""Caption discovery, parsing and sampling. `discovery.MediaScanner` is the entry point."""
