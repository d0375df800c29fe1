"""Times parsing and validation of a request body, and `json.loads` on the same bytes for comparison."""

import json
from pathlib import Path

import psutil

from benchmarks.common import create_sender, measure_median_seconds, print_table, start_thinkbind
from benchmarks.workloads import SIZES, build_conversation, encode_body, replace_counter
from thinkbind.binding.models import load_rules
from thinkbind.binding.parser import RequestParser
from thinkbind.binding.state import ValidationContext
from thinkbind.binding.validator import BindingValidator
from thinkbind.sealing import KeyRing, Sealer

RULES = load_rules()


def create_validate_function(sealer):
    """Return a function that parses and validates request bytes, with new caches."""
    parser = RequestParser(serving=True)
    validator = BindingValidator(RULES, sealer.lookup_binding)

    def validate_request(data):
        request = parser.parse(data)
        context = ValidationContext(
            RULES.get_model(request.body.model), None, True, request.system.digest, request.tools
        )
        state = validator.validate(request.history, context)
        assert state.depth and not state.mismatches

    return validate_request


def measure_row(name, data, sealer):
    """Return the table row for the request `data`: microseconds with warm caches, cold caches and `json.loads`."""
    bodies = [replace_counter(data, index) for index in range(51)]
    validate_cached = create_validate_function(sealer)
    loads_seconds = measure_median_seconds(lambda index: json.loads(bodies[index]), len(bodies))
    resent_seconds = measure_median_seconds(lambda index: validate_cached(bodies[index]), len(bodies))
    cold_seconds = measure_median_seconds(lambda index: create_validate_function(sealer)(bodies[index]), 9)
    return (
        name,
        *(f"{seconds * 1e6:,.0f}" for seconds in (resent_seconds, cold_seconds, loads_seconds)),
        f"{resent_seconds / loads_seconds:.2f}",
    )


def main():
    """Print the table for each history size."""
    with start_thinkbind("serve") as (url, process):
        sealer = Sealer(KeyRing(Path(psutil.Process(process.pid).cwd(), "keys.json")))
        sizes = SIZES | {"3.5 MB": (3_500_000, 400)}  # near the context window
        bodies = {name: encode_body(build_conversation(create_sender(url), *size)) for name, size in sizes.items()}
    header = ("History", "Resent, µs", "First seen, µs", "`json.loads`, µs", "Resent / `json.loads`")
    print_table(header, (measure_row(name, data, sealer) for name, data in bodies.items()))
