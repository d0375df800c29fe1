"""The Messages protocol: request schemas, errors, streams, dialects and platforms."""
