# Example alert rules for Prometheus. They expect a scrape job named nodeplug.
groups:
  - name: nodeplug
    rules:
      - alert: NodeplugDown
        expr: up{job="nodeplug"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: nodeplug on {{ $labels.instance }} does not answer, so no container can start with a grant.
          action: Run systemctl status nodeplug.
      - alert: NodeplugRestarting
        expr: changes(process_start_time_seconds{job="nodeplug"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: nodeplug on {{ $labels.instance }} has restarted {{ $value }} times in 30 minutes.
          action: Run journalctl -u nodeplug -p warning.
      - alert: NodeplugThreadStuck
        # The watchdog ends it within a minute, so one scrape is all that may see it.
        expr: min_over_time(nodeplug_thread_up[10m]) == 0
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.thread }} thread of nodeplug on {{ $labels.instance }} has been stuck.
          action: Check the disk and the journal.
      - alert: NodeplugDegraded
        expr: nodeplug_daemon_problems > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: nodeplug on {{ $labels.instance }} has a fault in its own sockets or files.
          action: Run nodeplug status.
      - alert: NodeplugReloadFailed
        expr: nodeplug_last_reload_successful == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The flag file on {{ $labels.instance }} is bad, so the next start of nodeplug may fail.
          action: Run nodeplug status.
      - alert: NodeplugPluginNotRegistered
        expr: sum without (state) (nodeplug_plugins{state=~"Failed|Refused|Unavailable"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The plugin {{ $labels.name }} on {{ $labels.instance }} does not serve.
          action: Run nodeplug get plugins.
      - alert: NodeplugPluginGone
        expr: >
          max_over_time(nodeplug_plugins{state="Registered"}[1d])
          unless ignoring (state) nodeplug_plugins
          and on (job, instance) up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The plugin {{ $labels.name }} on {{ $labels.instance }} has gone within the past day.
          action: Start it. If it was removed on purpose, silence this for a day.
      - alert: NodeplugResourceEmpty
        expr: sum without (state) (nodeplug_devices) == 0 and nodeplug_resource_active == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The plugin of {{ $labels.resource_name }} on {{ $labels.instance }} lists no devices.
          action: Check that they are plugged in.
      - alert: NodeplugResourceWithoutPlugin
        expr: nodeplug_resource_active == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: No plugin serves {{ $labels.resource_name }} on {{ $labels.instance }}.
          action: Start its plugin.
      - alert: NodeplugDevicesUnhealthy
        expr: nodeplug_devices{state="unhealthy"} > 0 and ignoring (state) nodeplug_resource_active == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} devices of {{ $labels.resource_name }} on {{ $labels.instance }} are unhealthy."
          action: Run nodeplug get devices {{ $labels.resource_name }}.
      - alert: NodeplugGrantInTrouble
        expr: nodeplug_grant_problems > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The grant {{ $labels.grant }} on {{ $labels.instance }} is not ready, or has lost a device.
          action: Run nodeplug get grants {{ $labels.grant }}.
      - alert: NodeplugRequestWaitsLong
        expr: nodeplug_queue_longest_wait_seconds > 3 * 86400
        labels: {severity: warning}
        annotations:
          summary: A request on {{ $labels.instance }} has waited for over three days.
          action: Run nodeplug get queue -o wide.
      - alert: NodeplugDevicesIdleWhileRequestsWait
        expr: >
          sum without (state) (nodeplug_devices{state="free"}) > 0
          and sum without (user) (nodeplug_queue_devices) > 0
        for: 12h
        labels: {severity: warning}
        annotations:
          summary: Devices of {{ $labels.resource_name }} on {{ $labels.instance }} have been free for 12 hours while requests wait.
          action: Run nodeplug top. Time limits let short jobs use the devices that are kept for a large one.
      - alert: NodeplugDeviceUsedWithoutGrant
        expr: nodeplug_outsiders > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.user }} uses a device of {{ $labels.resource_name }} on {{ $labels.instance }} without a grant."
          action: Run nodeplug status.
      - alert: NodeplugDeviceStillCordoned
        expr: nodeplug_cordons > 0
        for: 7d
        labels: {severity: warning}
        annotations:
          summary: A device of {{ $labels.resource_name }} on {{ $labels.instance }} has been cordoned for a week.
          action: Repair it, and run nodeplug uncordon.
      - alert: NodeplugStorageInTrouble
        expr: nodeplug_storage_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.kind }} {{ $labels.name }} on {{ $labels.instance }} cannot be bound, grown or reclaimed.
          action: Run nodeplug get {{ $labels.kind }}.
      - alert: NodeplugClusterInTrouble
        expr: nodeplug_cluster_up == 0 or nodeplug_cluster_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: nodeplug on {{ $labels.instance }} cannot read or write all that it needs in its cluster.
          action: Run nodeplug status.
      - alert: NodeplugHookInTrouble
        expr: sum without (state) (nodeplug_hooks{state=~"Broken|Failing|Waiting"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The hook {{ $labels.hook }} on {{ $labels.instance }} is broken, keeps failing, or waits for the cluster.
          action: Run nodeplug get hooks {{ $labels.hook }}.
      - alert: NodeplugHookDropsTasks
        expr: increase(nodeplug_hook_dropped_total{what="tasks"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The hook {{ $labels.hook }} on {{ $labels.instance }} has missed events or scheduled times.
          action: Run nodeplug get hooks {{ $labels.hook }}.
      - alert: NodeplugPoolFull
        expr: nodeplug_pool_jobs{state="queued"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Jobs wait for a thread in {{ $labels.pool }} on {{ $labels.instance }}.
          action: Look for a plugin that hangs, or raise --max-pool-threads.
