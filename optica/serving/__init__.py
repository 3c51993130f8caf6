"""The streaming HTTP server of `optica serve`, and its web page. Start at server.py."""
