"""The schema of the JSON report. `python -m thinkbind.reports.schema` prints it."""

import json

import msgspec

from thinkbind.analysis.report import Report

if __name__ == "__main__":
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Report)}
    print(json.dumps(schema, indent=2))
