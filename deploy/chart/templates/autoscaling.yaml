{{- $scaling := .Values.autoscaling }}
{{- if eq $scaling.mode "cpu" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "feedline.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name | quote }}}
  minReplicas: {{ $scaling.min }}
  maxReplicas: {{ $scaling.max }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $scaling.targetPercent }}}
  behavior: {{ toJson $scaling.behavior }}
{{- else if eq $scaling.mode "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "feedline.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ .Release.Name | quote }}}
  minReplicaCount: {{ $scaling.min }}
  maxReplicaCount: {{ $scaling.max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $scaling.behavior }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.mode is keda, so set autoscaling.prometheus to the URL of the Prometheus that scrapes the workers." $scaling.prometheus | quote }}
        query: {{ include "feedline.queries" (list . "files/demand.promql") | toJson }}
        threshold: {{ divf $scaling.targetPercent 100 | quote }}
        # An empty query result must keep the replica count, and not count as zero demand.
        ignoreNullValues: "false"
{{- end }}
