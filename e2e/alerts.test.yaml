# For `promtool test rules`. Each alert is quiet at first, and then fires for the one series that it should.
rule_files: [../deploy/helm/tessera/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tessera_leader{instance="a"}', values: 1x10 0x20}
      - {series: 'tessera_leader{instance="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: TesseraNoLeader, eval_time: 14m}
      - alertname: TesseraNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No Tessera controller leads, so new pods get no shares, and no slices on demand."
              description: "Run `kubectl gpu doctor`."
  - interval: 1m
    input_series:
      - {series: 'tessera_node_online{Hostname="a"}', values: 1x5 0x30}
      - {series: 'tessera_node_online{Hostname="b"}', values: 1x35}
    alert_rule_test:
      - {alertname: TesseraNodeOffline, eval_time: 15m}
      - alertname: TesseraNodeOffline
        eval_time: 25m
        exp_alerts:
          - exp_labels: {Hostname: a, severity: warning}
            exp_annotations:
              summary: "Node a has GPUs but takes no claims."
              description: "Run `kubectl gpu doctor`."
  - interval: 1m
    input_series:
      - {series: 'tessera_node_check_ok{Hostname="a",check="cdi"}', values: 0x40}
      - {series: 'tessera_node_check_ok{Hostname="a",check="isolation"}', values: 1x40}
    alert_rule_test:
      - {alertname: TesseraNodeCheckFailing, eval_time: 20m}
      - alertname: TesseraNodeCheckFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {Hostname: a, check: cdi, severity: warning}
            exp_annotations:
              summary: "Node a fails the check cdi."
              description: "Run `kubectl gpu doctor`."
  - interval: 1m
    input_series:
      - {series: 'tessera_gpu_healthy{Hostname="a",UUID="GPU-1"}', values: 1x5 0x10}
      - {series: 'tessera_gpu_healthy{Hostname="a",UUID="GPU-2"}', values: 1x15}
    alert_rule_test:
      - {alertname: TesseraGpuUnhealthy, eval_time: 6m}
      - alertname: TesseraGpuUnhealthy
        eval_time: 10m
        exp_alerts:
          - exp_labels: {Hostname: a, UUID: GPU-1, severity: warning}
            exp_annotations:
              summary: "GPU-1 on a is unhealthy."
              description: "Run `kubectl gpu drain GPU-1`, then reset the GPU."
  - interval: 1m
    input_series:
      - {series: 'tessera_kubelet_call_seconds_count{instance="a",result="error"}', values: 0+1x30}
      - {series: 'tessera_kubelet_call_seconds_count{instance="b",result="ok"}', values: 0+9x30}
    alert_rule_test:
      - {alertname: TesseraPrepareFailing, eval_time: 8m}
      - alertname: TesseraPrepareFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The plugin at a keeps failing to prepare claims."
              description: "Run `kubectl gpu why -A`."
  - interval: 1m
    input_series:
      - {series: 'tessera_longest_wait_seconds{reason="Fragmented"}', values: 0+60x45}
      - {series: 'tessera_longest_wait_seconds{reason="Busy"}', values: 600x45}
    alert_rule_test:
      - {alertname: TesseraClaimsWaiting, eval_time: 30m}
      - alertname: TesseraClaimsWaiting
        eval_time: 40m
        exp_alerts:
          - exp_labels: {reason: Fragmented, severity: warning}
            exp_annotations:
              summary: "Claims have waited for over 30 minutes (Fragmented)."
              description: "Run `kubectl gpu why -A`."
  - interval: 1m
    input_series:
      - {series: 'tessera_waiting_claims{reason="WriteRefused"}', values: _x10 2x20}
      - {series: 'tessera_waiting_claims{reason="Busy"}', values: 5x30}
    alert_rule_test:
      - {alertname: TesseraWritesRefused, eval_time: 15m}
      - alertname: TesseraWritesRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The API server keeps refusing writes that pods need for their GPUs."
              description: "Run `kubectl gpu why -A`."
  - interval: 1m
    input_series:
      - {series: 'tessera_capacity_gpus{state="stranded"}', values: 1x70 3x70}
      - {series: 'tessera_capacity_gpus{state="allocated"}', values: 15x140}
    alert_rule_test:
      - {alertname: TesseraCapacityStranded, eval_time: 70m}
      - alertname: TesseraCapacityStranded
        eval_time: 135m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: "Over a tenth of the GPU capacity can be used by no request."
              description: "Run `kubectl gpu status`."
  - interval: 1m
    input_series:
      - {series: 'tessera_pod_idle_seconds{namespace="team",pod="a",type="gpu"}', values: 14000+60x20}
      - {series: 'tessera_pod_idle_seconds{namespace="team",pod="b",type="share"}', values: 99999x20}
    alert_rule_test:
      - {alertname: TesseraGpuHeldIdle, eval_time: 6m}
      - alertname: TesseraGpuHeldIdle
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: team, pod: a, severity: info}
            exp_annotations:
              summary: "team/a has held a whole GPU idle for over 4 hours."
              description: "Run `kubectl gpu top -n team`."
  - interval: 1m
    input_series:
      - {series: 'tessera_webhooks_reachable{instance="a"}', values: 1x10 0x20}
    alert_rule_test:
      - {alertname: TesseraWebhooksUnreachable, eval_time: 14m}
      - alertname: TesseraWebhooksUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "The API server does not reach Tessera's webhooks, so no allocation is checked against the others."
              description: "Run `kubectl gpu doctor`."
