"""An OpenAI-compatible server. It needs the `serve` extra, so it is imported only by its command."""
