rule_files: [../../../packaging/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy server raises nothing, even with a disk that a limit slows
    interval: 1m
    input_series:
      - {series: 'up{job="iser-target"}', values: 1x90}
      - {series: 'iser_target_disk_health{disk="vm", health="ready"}', values: 1x90}
      - {series: 'iser_target_disk_health{disk="vm", health="failed"}', values: 0x90}
      - {series: iser_target_portals_down, values: 0x90}
      - {series: iser_target_last_reload_successful, values: 1x90}
      - {series: iser_target_rdma_errors_total, values: 7x90}
      - {series: 'iser_target_login_failures_total{reason="not found"}', values: 50x90}
      - {series: 'iser_target_pool_warning{pool="p"}', values: 0x90}
      - {series: 'iser_target_pool_free_bytes{pool="p"}', values: 300x90}
      - {series: 'iser_target_pool_allocated_bytes{pool="p"}', values: 700x90}
      - {series: 'iser_target_command_duration_seconds_bucket{disk="vm", operation="read", le="2"}', values: 0x90}
      - {series: 'iser_target_command_duration_seconds_bucket{disk="vm", operation="read", le="+Inf"}', values: 0+60x90}
      - {series: 'iser_target_throttled_commands_total{disk="vm", operation="read"}', values: 0+60x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 80m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="iser-target"}', values: 0x90}
      - {series: 'iser_target_disk_health{disk="vm", health="failed"}', values: 1x90}
      - {series: iser_target_portals_down, values: 1x90}
      - {series: iser_target_last_reload_successful, values: 0x90}
      - {series: iser_target_rdma_errors_total, values: 0+1x90}
      - {series: 'iser_target_login_failures_total{reason="not found"}', values: 0+5x90}
      - {series: 'iser_target_pool_warning{pool="p"}', values: 1x90}
      - {series: 'iser_target_pool_free_bytes{pool="p"}', values: 100-1x90}
      - {series: 'iser_target_pool_allocated_bytes{pool="p"}', values: 900+1x90}
      - {series: 'iser_target_command_duration_seconds_bucket{disk="vm", operation="read", le="2"}', values: 0x90}
      - {series: 'iser_target_command_duration_seconds_bucket{disk="vm", operation="read", le="+Inf"}', values: 0+60x90}
      - {series: 'iser_target_throttled_commands_total{disk="vm", operation="read"}', values: 0x90}
      - {series: 'iser_target_host_command_duration_seconds_bucket{host="a", le="16"}', values: 0x90}
      - {series: 'iser_target_host_command_duration_seconds_bucket{host="a", le="+Inf"}', values: 0+60x90}
      - {series: 'iser_target_host_throttled_commands_total{host="a"}', values: 0+60x90}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 80m, exp_samples: [{value: 11}]}
    alert_rule_test:
      - alertname: IserTargetDiskNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, disk: vm, health: failed}
            exp_annotations: {summary: Disk vm is failed. iser-target status gives the reason.}
