"""Pure functions that rewrite requests. Nothing here does I/O or imports the SDK."""
