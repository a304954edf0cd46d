# Prometheus alert rules. RouterDown expects the scrape job to be named trtllm-router.
groups:
  - name: trtllm-router
    rules:
      - alert: RouterDown
        expr: up{job="trtllm-router"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: RouterModelNotReady
        # A model that is still loading for the first time is left to RouterWorkerStuck.
        expr: router_model_ready == 0 and max_over_time(router_model_ready[1h]) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has no ready worker."
      - alert: RouterWorkerDown
        expr: sum without (state) (router_worker_state{state=~"backoff|failed"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} is down; `trtllm-router status` says why."
      - alert: RouterWorkerStuck
        expr: router_worker_state{state="ready"} == 0
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} has been out of service for 45 minutes."
      - alert: RouterWorkerRestarting
        expr: increase(router_worker_restarts_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} keeps restarting; see the router's log."
      - alert: RouterRequestsFailing
        expr: |
          sum without (outcome) (rate(router_requests_total{outcome=~"unknown|internal|unavailable|resource_exhausted|deadline_exceeded"}[5m]))
            / sum without (outcome) (rate(router_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} on {{ $labels.instance }} fail."
      - alert: RouterMissingTargets
        expr: rate(router_within_target_requests_total[10m]) / rate(router_judged_requests_total[10m]) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of requests to {{ $labels.model }} meet the latency targets."
      - alert: RouterQueueStanding
        expr: min_over_time(router_queued_requests[5m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue for {{ $labels.model }} on {{ $labels.instance }} does not empty; add workers."
      - alert: RouterAdaptersThrashing
        expr: |
          sum without (tier) (rate(router_adapter_requests_total{tier="disk"}[15m]))
            / (sum without (tier) (rate(router_adapter_requests_total[15m])) > 1) > 0.3
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model }} often loads adapters from disk; raise `adapters.host_slots`."
