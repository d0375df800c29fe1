"""Audits a gateway by acting as both its client and its upstream.

`upstream` runs behind the gateway, and `client` sends conversations through it. Each request produces a `RoundTrip`
with four values: the request as *sent* and as it *arrived*, and the reply as *issued* and as *received*. The checks
in `duties` compare them, using the normalized forms from `normalize`.

A gateway defect must fail only its own duty. The simulator therefore answers the request as it was sent, and a
conversation continues from the reply as it was issued, so corruption in one direction does not affect the next. The
exceptions are `no_edit` and `binding_error`, which depend on the API's verdict and validate the request as it arrived.
"""

from thinkbind.audit.client import Gateway
from thinkbind.audit.report import AuditReport, render_json, render_text
from thinkbind.audit.run import run_audit

__all__ = ["AuditReport", "Gateway", "render_json", "render_text", "run_audit"]
