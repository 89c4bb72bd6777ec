# Headless, so that its name resolves to every ready worker.
apiVersion: v1
kind: Service
metadata:
  {{- include "feedline.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "feedline.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7070}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "feedline.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "feedline.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.trainers }}
      ports: [{port: 7070}]
    - from: {{ toJson .Values.networkPolicy.scrapers }}
      ports: [{port: 9070}]
{{- end }}
