# Alert rules for Prometheus. The thresholds suit a job whose steps take up to a few minutes.
groups:
  - name: weightsync
    rules:
      - alert: WeightsyncEngineDown
        expr: weightsync_engine_state{state="down"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Engine {{ $labels.engine }} has workers that are not connected"
          description: >-
            Take it out of rotation. If it has restarted, it lacks the trainer's weights until the
            next update.

      - alert: WeightsyncEngineDirty
        expr: weightsync_engine_state{state="dirty"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Engine {{ $labels.engine }} has partly overwritten weights"
          description: It cannot serve until a full update succeeds. The trainer's log has the cause.

      - alert: WeightsyncEngineStaysPaused
        expr: weightsync_engine_paused_seconds > 300
        labels: {severity: critical}
        annotations:
          summary: "Engine {{ $labels.engine }} has been paused for {{ $value | humanizeDuration }}"
          description: An update has failed or is stuck. The next one that succeeds resumes it.

      - alert: WeightsyncEngineBehind
        expr: weightsync_engine_lag_versions >= 3 or weightsync_engine_lag_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} lacks the trainer's newest version"
          description: It may be answering with old weights. The trainer's log has the cause.

      # A driver exports no consumers_required, so its workers do not repeat their engine's alerts.
      - alert: WeightsyncConsumerBehind
        expr: >-
          weightsync_consumer_lag_seconds > 300
          and on (job, instance, endpoint) weightsync_consumers_required
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Consumer {{ $labels.consumer }} lacks the newest version"
          description: Run weightsync status, which shows its last error.

      - alert: WeightsyncTooFewConsumers
        expr: >-
          weightsync_consumers{connection="connected"}
          < ignoring (connection) weightsync_consumers_required
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.endpoint }} has only {{ $value }} of the consumers that it requires"
          description: No update can succeed until more connect.

      - alert: WeightsyncUpdateFailed
        expr: increase(weightsync_updates_total{result="failed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An update failed on {{ $labels.endpoint }}"
          description: The metric weightsync_failures_total has the step, and the trainer's log the cause.

      - alert: WeightsyncStepKeepsFailing
        expr: increase(weightsync_failures_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Step {{ $labels.step }} keeps failing on {{ $labels.endpoint }}"
          description: The trainer's log has the cause.

      - alert: WeightsyncNoUpdates
        expr: time() - weightsync_last_update_timestamp_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "No update has succeeded on {{ $labels.endpoint }} for {{ $value | humanizeDuration }}"
          description: The trainer is stuck, or its updates fail.

      - alert: WeightsyncTrainerStalls
        expr: rate(weightsync_stall_seconds_sum[30m]) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The trainer spends {{ $value | humanizePercentage }} of its time in updates"
          description: Look for a slow transport in weightsync status, and a slow step on the dashboard.

      - alert: WeightsyncPausesAreLong
        expr: rate(weightsync_pause_seconds_sum[30m]) / rate(weightsync_pause_seconds_count[30m]) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An update pauses an engine for {{ $value | humanizeDuration }} on average"
          description: Look for a slow transport in weightsync status, and a slow step on the dashboard.

      # A trainer that starts again may take another private endpoint, so that is not compared.
      - alert: WeightsyncTrainerGone
        expr: >-
          max_over_time(weightsync_versions_published[15m])
          unless on (job, instance) weightsync_versions_published
        for: 2m
        labels: {severity: info}
        annotations:
          summary: "The metrics of {{ $labels.endpoint }} have stopped"
          description: Its job has ended, died or cannot be scraped, so no other alert can fire for it.
