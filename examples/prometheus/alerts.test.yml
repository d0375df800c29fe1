# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: one edit fires the alert for a while, and a change of model does not
    interval: 1m
    input_series:
      - series: 'thinkbind_mismatched_requests_total{model="claude-fable-5-1",reason="prefix_binding_mismatch"}'
        values: 0x10 1x30
      - series: 'thinkbind_mismatched_requests_total{model="claude-opus-5",reason="model_binding_mismatch"}'
        values: 0+5x40
    alert_rule_test:
      - {eval_time: 9m, alertname: ThinkingBrokenByEdit}
      - eval_time: 12m
        alertname: ThinkingBrokenByEdit
        exp_alerts:
          - exp_labels: {model: claude-fable-5-1, severity: warning}
            exp_annotations:
              summary: "Requests to claude-fable-5-1 edit their history, which breaks preserved thinking."
              description: "The proxy's log and page name the cause, and `thinkbind explain CAUSE` shows the fix."
      - {eval_time: 25m, alertname: ThinkingBrokenByEdit}

  - name: a lasting backlog fires the alert, but neither one fault nor clients that disconnect do
    interval: 1m
    input_series:
      - series: 'thinkbind_unchecked_requests_total{reason="backlog"}'
        values: 0+3x30
      - series: 'thinkbind_unchecked_requests_total{reason="fault"}'
        values: 0 1x30
      - series: 'thinkbind_unchecked_requests_total{reason="incomplete"}'
        values: 0+3x30
    alert_rule_test:
      - {eval_time: 10m, alertname: ThinkingNotChecked}
      - eval_time: 20m
        alertname: ThinkingNotChecked
        exp_alerts:
          - exp_labels: {reason: backlog, severity: warning}
            exp_annotations:
              summary: "Requests keep passing the proxy without a full check: backlog."

  - name: forgetting fires the alert only while unknown thinking comes back
    interval: 1m
    input_series:
      - series: thinkbind_forgotten_blocks_total
        values: 0+8x40
      - series: thinkbind_untraced_blocks_total
        values: 0x20 1+1x20
    alert_rule_test:
      - {eval_time: 15m, alertname: ThinkingForgotten}
      - eval_time: 25m
        alertname: ThinkingForgotten
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The proxy's ledger is full, and thinking comes back that it does not know. Raise --memory."
