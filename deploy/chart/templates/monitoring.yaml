{{- define "feedline.monitoring" -}}
{{ include "feedline.metadata" . }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
{{- if .Values.monitoring.enabled }}
{{- $dashboard := include "feedline.queries" (list . "files/dashboard.json") | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "feedline.monitoring" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  feedline-{{ .Release.Namespace }}-{{ .Release.Name }}.json: {{ set $dashboard "title" (include "feedline.job" .) | toJson | toJson }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "feedline.monitoring" . | nindent 2 }}
spec:
  # The workers, and trainers that have this label and a port named "metrics".
  selector:
    matchLabels:
      feedline/fleet: {{ .Release.Name | quote }}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "feedline.job" . | quote }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "feedline.monitoring" . | nindent 2 }}
spec:
  {{- include "feedline.queries" (list . "files/alerts.yaml") | nindent 2 }}
{{- end }}
{{- end }}
