groups:
  - name: thinkbind
    rules:
      - alert: ThinkingBrokenByEdit
        expr: sum by (model) (increase(thinkbind_mismatched_requests_total{reason="prefix_binding_mismatch"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Requests to {{ $labels.model }} edit their history, which breaks preserved thinking."
          description: "The proxy's log and page name the cause, and `thinkbind explain CAUSE` shows the fix."

      - alert: ThinkingForgotten
        expr: increase(thinkbind_forgotten_blocks_total[10m]) > 0 and increase(thinkbind_untraced_blocks_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The proxy's ledger is full, and thinking comes back that it does not know. Raise --memory."

      - alert: ThinkingNotChecked
        expr: sum by (reason) (increase(thinkbind_unchecked_requests_total{reason=~"backlog|fault|unreadable_reply"}[10m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Requests keep passing the proxy without a full check: {{ $labels.reason }}."
