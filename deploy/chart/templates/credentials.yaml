{{- if not (or .Values.credentials.insecure .Values.credentials.existingSecret) }}
{{- $name := .Release.Name }}
{{- /* Running trainers use these credentials, so an upgrade must keep them. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (print $name "-worker")).data }}
{{- if not $data }}
{{- $host := print $name "." .Release.Namespace }}
{{- $hosts := list $name $host (print $host ".svc") (print $host ".svc." .Values.credentials.clusterDomain) }}
{{- $ca := genCA (print $name " CA") 3650 }}
{{- $cert := genSignedCert $name nil $hosts 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) "token" (randAlphaNum 48 | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-worker
  labels:
    {{- include "feedline.labels" . | nindent 4 }}
# Without access to the cluster, Helm generates new credentials, which would disconnect the
# trainers. The API server rejects them, because the Secret is immutable.
immutable: true
data: {{ toJson $data }}
---
# Trainers get no key, so none of them can impersonate a worker.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-trainer
  labels:
    {{- include "feedline.labels" . | nindent 4 }}
immutable: true
data: {{ pick $data "ca.crt" "token" | toJson }}
{{- end }}
