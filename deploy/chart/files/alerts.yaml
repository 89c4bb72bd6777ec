groups:
  - name: feedline
    rules:
      - alert: FeedlineTrainersWaiting
        expr: >-
          sum by (job, pipeline) (rate(feedline_worker_trainer_wait_seconds_total{job=~'feedline.*'}[5m]))
          / sum by (job, pipeline) (rate(feedline_worker_trainer_seconds_total{job=~'feedline.*'}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Trainers of {{ $labels.pipeline }} wait for data {{ $value | humanizePercentage }} of the time. Run `feedline top` to see why.
      # From the trainer's own metrics, so it fires also when no worker can be reached.
      - alert: FeedlineTrainerStalled
        expr: rate(feedline_client_wait_seconds_total{job=~'feedline.*'}[2m]) > 0.95
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does nothing but wait for data. Its log says what for."
      - alert: FeedlineNoWorkers
        # In the chart the job is one name, which `absent` gives the alert as a label.
        expr: absent(feedline_worker_processes{job=~'feedline.*'})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Feedline worker can be scraped. Look at the pods, and at the NetworkPolicy.
      - alert: FeedlineBlocksFailing
        expr: sum by (job, outcome) (increase(feedline_worker_blocks_total{job=~'feedline.*', outcome!='ok'}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Blocks fail as {{ $labels.outcome }}. The workers' logs name the record and the error.
      - alert: FeedlineBlocksRecomputed
        expr: >-
          sum by (job) (rate(feedline_worker_recomputed_blocks_total{job=~'feedline.*'}[10m]))
          / sum by (job) (rate(feedline_worker_blocks_total{job=~'feedline.*'}[10m]))
          > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of blocks are computed again. Give the workers a larger store."
      - alert: FeedlineWorkersLost
        expr: max by (job) (increase(feedline_client_failovers_total{job=~'feedline.*'}[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: Trainers keep losing workers. Look for evictions, lack of memory or network faults.
