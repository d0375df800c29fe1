"""Converts other libraries' message forms to the Messages format. Malformed input raises one of `SHAPE_ERRORS`."""
