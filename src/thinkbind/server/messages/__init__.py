"""The Messages endpoint without HTTP: request validation, model context and reply generation."""
