# Prometheus alert rules for iser-target. The first assumes that the scrape job is called iser-target.
groups:
  - name: iser-target
    rules:
      - alert: IserTargetDown
        expr: up{job="iser-target"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Check that iser-target runs there."

      - alert: IserTargetDiskNotReady
        expr: iser_target_disk_health{health!="ready"} == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if $labels.disk }}Disk {{ $labels.disk }}{{ else }}LUN {{ $labels.lun }} of {{ $labels.target }}{{ end }}
            is {{ $labels.health }}. iser-target status gives the reason.

      - alert: IserTargetPortalDown
        expr: iser_target_portals_down > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A portal cannot listen, so hosts have lost a path. iser-target status gives the reason.

      - alert: IserTargetReloadRefused
        expr: iser_target_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The last reload was refused, so the file differs from what is served. Run iser-target reload --dry-run.

      - alert: IserTargetPoolWarning
        expr: iser_target_pool_warning == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is nearly full or cannot be used. iser-target pool list says which.

      - alert: IserTargetPoolAlmostFull
        expr: iser_target_pool_free_bytes / (iser_target_pool_free_bytes + iser_target_pool_allocated_bytes) < 0.05
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has {{ $value | humanizePercentage }} free, and writes fail once it is full. Add space, or delete snapshots.

      - alert: IserTargetPoolFillingUp
        expr: >-
          predict_linear(iser_target_pool_free_bytes[6h], 24 * 3600) < 0
          and iser_target_pool_free_bytes < iser_target_pool_allocated_bytes
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: At its present rate, pool {{ $labels.pool }} is full within a day. Add space, or delete snapshots.

      # A limit makes commands slow on purpose, so disks whose commands wait for one are left out.
      - alert: IserTargetDiskSlow
        expr: >-
          histogram_quantile(0.99, sum by (instance, target, lun, disk, le)
          (rate(iser_target_command_duration_seconds_bucket{operation=~"read|write"}[5m]))) > 1
          unless sum by (instance, target, lun, disk) (rate(iser_target_throttled_commands_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.disk }}Disk {{ $labels.disk }}{{ else }}LUN {{ $labels.lun }} of {{ $labels.target }}{{ end }}
            takes over a second for 1% of its reads and writes. Check its storage.

      - alert: IserTargetLimitRisksTimeouts
        expr: >-
          histogram_quantile(0.99, sum by (instance, host, le) (rate(iser_target_host_command_duration_seconds_bucket[5m]))) > 10
          and sum by (instance, host) (rate(iser_target_host_throttled_commands_total[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Commands of host {{ $labels.host }} wait over 10 seconds under a limit. Raise the limit, or lower the host's queue depth.

      - alert: IserTargetLoginsFailing
        expr: increase(iser_target_login_failures_total[10m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Logins keep failing: {{ $labels.reason }}. The server's log names the initiators."

      - alert: IserTargetRDMAErrors
        expr: increase(iser_target_rdma_errors_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: RDMA errors are ending connections. Check the server's log and the fabric.
