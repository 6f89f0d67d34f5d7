groups:
  - name: tessera
    rules:
      - alert: TesseraNoLeader
        expr: absent(tessera_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No Tessera controller leads, so new pods get no shares, and no slices on demand."
          description: "Run `kubectl gpu doctor`."
      - alert: TesseraWebhooksUnreachable
        expr: tessera_webhooks_reachable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The API server does not reach Tessera's webhooks, so no allocation is checked against the others."
          description: "Run `kubectl gpu doctor`."
      - alert: TesseraNodeOffline
        expr: tessera_node_online == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.Hostname }} has GPUs but takes no claims."
          description: "Run `kubectl gpu doctor`."
      - alert: TesseraNodeCheckFailing
        expr: tessera_node_check_ok == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.Hostname }} fails the check {{ $labels.check }}."
          description: "Run `kubectl gpu doctor`."
      - alert: TesseraGpuUnhealthy
        expr: tessera_gpu_healthy == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.UUID }} on {{ $labels.Hostname }} is unhealthy."
          description: "Run `kubectl gpu drain {{ $labels.UUID }}`, then reset the GPU."
      - alert: TesseraPrepareFailing
        expr: sum by (instance) (increase(tessera_kubelet_call_seconds_count{result="error"}[10m])) >= 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The plugin at {{ $labels.instance }} keeps failing to prepare claims."
          description: "Run `kubectl gpu why -A`."
      - alert: TesseraClaimsWaiting
        expr: max by (reason) (tessera_longest_wait_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Claims have waited for over 30 minutes ({{ $labels.reason }})."
          description: "Run `kubectl gpu why -A`."
      - alert: TesseraWritesRefused
        expr: sum(tessera_waiting_claims{reason="WriteRefused"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The API server keeps refusing writes that pods need for their GPUs."
          description: "Run `kubectl gpu why -A`."
      - alert: TesseraCapacityStranded
        expr: sum(tessera_capacity_gpus{state="stranded"}) / sum(tessera_capacity_gpus) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Over a tenth of the GPU capacity can be used by no request."
          description: "Run `kubectl gpu status`."
      - alert: TesseraGpuHeldIdle
        expr: max by (namespace, pod) (tessera_pod_idle_seconds{type="gpu"}) > 4 * 3600
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has held a whole GPU idle for over 4 hours."
          description: "Run `kubectl gpu top -n {{ $labels.namespace }}`."
