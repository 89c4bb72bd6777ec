{{- if .Values.pipelines }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-{{ include "feedline.code" . }}
  labels:
    {{- include "feedline.labels" . | nindent 4 }}
immutable: true
# Encoded, so that neither Helm nor YAML can change a byte of the code.
binaryData:
  pipelines.py: {{ .Values.pipelines | b64enc | quote }}
  {{- range $name, $text := .Values.files }}
  {{ $name | quote }}: {{ $text | b64enc | quote }}
  {{- end }}
{{- end }}
