# A release serves one version of the code: `image`, `pipelines`, `files` and `pipelinesPath`.
# An upgrade that changes them is rejected. Install a second release alongside the first.

# Built from deploy/Dockerfile. It needs a fixed tag or a digest.
image: ""
imagePullSecrets: []
# The text of pipelines.py, given with --set-file. It goes into a ConfigMap.
pipelines: ""
# Modules that it imports, by file name.
files: {}
# The path of the pipelines file in the image, if `pipelines` is empty.
pipelinesPath: /app/pipelines.py

# A worker runs one compute process for each CPU of the limit. Requests follow the limits, as the
# autoscaler measures CPU use against the request.
resources:
  limits: {cpu: "4", memory: 8Gi}
# Memory for computed blocks. It counts against the limit above.
storeGiB: 2
# Node disk for decoded copies of compressed files.
scratchGiB: 16
drainSeconds: 20
# More flags for `feedline serve`, and more environment variables.
args: []
env: []

# The data. The working directory is /app, so a volume at /app/data serves "data/train-*".
volumes: []
volumeMounts: []
serviceAccount:
  # An existing account. Without it, the chart creates one.
  name: ""
  # For a cloud's workload identity.
  annotations: {}

credentials:
  # A Secret with tls.crt, tls.key, ca.crt and token. Without it, the chart generates these once.
  existingSecret: ""
  # No TLS and no token.
  insecure: false
  clusterDomain: cluster.local

networkPolicy:
  enabled: true
  # The peers that may connect to the gRPC port (trainers) and to the metrics port (scrapers).
  trainers:
    - podSelector: {}
  scrapers:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

autoscaling:
  # cpu: needs no add-on. keda: scales on load and trainer wait time. fixed: stays at `min`.
  mode: cpu
  min: 2
  max: 32
  # The target utilization of the workers. The remaining capacity absorbs a worker failure.
  targetPercent: 70
  # For keda: the URL of the Prometheus that scrapes this release.
  prometheus: ""
  behavior:
    scaleUp:
      # A trainer that starts, or a worker that joins, causes a short load spike.
      stabilizationWindowSeconds: 60
      policies:
        - {type: Percent, value: 100, periodSeconds: 60}
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - {type: Percent, value: 25, periodSeconds: 60}

monitoring:
  # A dashboard, and if the cluster has the Prometheus Operator, a PodMonitor and alerts.
  enabled: true
  # The labels by which your Prometheus selects these objects, such as {release: kube-prometheus-stack}.
  labels: {}

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
