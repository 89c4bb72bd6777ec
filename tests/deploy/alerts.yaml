# For `promtool test rules`. Each alert has a series that must fire it, and one that must not.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'feedline_worker_trainer_seconds_total{job="feedline",pipeline="slow"}', values: 0+60x30}
      - {series: 'feedline_worker_trainer_wait_seconds_total{job="feedline",pipeline="slow"}', values: 0+15x30}
      - {series: 'feedline_worker_trainer_seconds_total{job="feedline",pipeline="healthy"}', values: 0+60x30}
      # A slow start, and then almost no waiting.
      - {series: 'feedline_worker_trainer_wait_seconds_total{job="feedline",pipeline="healthy"}', values: 0 60+1x29}
      - {series: 'feedline_worker_trainer_seconds_total{job="feedline",pipeline="unused"}', values: 0+0x30}
      - {series: 'feedline_worker_trainer_wait_seconds_total{job="feedline",pipeline="unused"}', values: 0+0x30}
      - {series: 'feedline_client_wait_seconds_total{job="feedline",instance="stuck"}', values: 0+60x30}
      - {series: 'feedline_client_wait_seconds_total{job="feedline",instance="slow"}', values: 0+15x30}
      - {series: 'feedline_worker_processes{job="feedline"}', values: 4+0x15 stale}
      - {series: 'feedline_worker_blocks_total{job="feedline",outcome="ok"}', values: 0+100x30}
      - {series: 'feedline_worker_blocks_total{job="feedline",outcome="pipeline"}', values: 0+0x30}
      - {series: 'feedline_worker_blocks_total{job="feedline",outcome="transient"}', values: 0+0x4 1+0x25}
      - {series: 'feedline_worker_recomputed_blocks_total{job="feedline"}', values: 0+50x30}
      - {series: 'feedline_worker_blocks_total{job="feedline-healthy",outcome="ok"}', values: 0+100x30}
      - {series: 'feedline_worker_recomputed_blocks_total{job="feedline-healthy"}', values: 0+5x30}
      - {series: 'feedline_client_failovers_total{job="feedline"}', values: 0+1x30}
      - {series: 'feedline_client_failovers_total{job="feedline-healthy"}', values: 0+0x9 2+0x20}
    alert_rule_test:
      - {alertname: FeedlineTrainersWaiting, eval_time: 5m}
      - alertname: FeedlineTrainersWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: feedline, pipeline: slow}
            exp_annotations:
              summary: Trainers of slow wait for data 25% of the time. Run `feedline top` to see why.
      - alertname: FeedlineTrainerStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: feedline, instance: stuck}
            exp_annotations:
              summary: stuck does nothing but wait for data. Its log says what for.
      - {alertname: FeedlineNoWorkers, eval_time: 15m}
      - alertname: FeedlineNoWorkers
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Feedline worker can be scraped. Look at the pods, and at the NetworkPolicy.
      - alertname: FeedlineBlocksFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: feedline, outcome: transient}
            exp_annotations:
              summary: Blocks fail as transient. The workers' logs name the record and the error.
      - {alertname: FeedlineBlocksFailing, eval_time: 20m}
      - alertname: FeedlineBlocksRecomputed
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: feedline}
            exp_annotations:
              summary: 50% of blocks are computed again. Give the workers a larger store.
      - alertname: FeedlineWorkersLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: feedline}
            exp_annotations:
              summary: Trainers keep losing workers. Look for evictions, lack of memory or network faults.
