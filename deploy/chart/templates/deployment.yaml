{{- include "feedline.checks" . -}}
{{- $secure := not .Values.credentials.insecure -}}
{{- $code := include "feedline.code" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "feedline.metadata" . | nindent 2 }}
spec:
  {{- if eq .Values.autoscaling.mode "fixed" }}
  replicas: {{ .Values.autoscaling.min }}
  {{- end }}
  # A selector is immutable, so changed code is rejected even where Helm's `lookup` is unavailable.
  selector:
    matchLabels:
      {{- include "feedline.selector" . | nindent 6 }}
      feedline/code: {{ $code | quote }}
  # Loaders resolve the Service every few seconds, and must find a new pod before an old one exits.
  minReadySeconds: 15
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels:
        {{- include "feedline.labels" . | nindent 8 }}
        feedline/code: {{ $code | quote }}
        feedline/fleet: {{ .Release.Name | quote }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ .Values.serviceAccount.name | default .Release.Name | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      # No fsGroup: the kubelet would change the owner of every file of the data.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: {{ .Values.image | quote }}
          command: [feedline, serve]
          args:
            - {{ if .Values.pipelines }}/etc/feedline/code/pipelines.py{{ else }}{{ .Values.pipelinesPath | quote }}{{ end }}
            - --host=$(POD_IP)
            - --port=7070
            - --health-port=7071
            - --metrics-port=9070
            - --store-bytes={{ .Values.storeGiB }}Gi
            - --scratch-dir=/scratch
            - --scratch-bytes={{ .Values.scratchGiB }}Gi
            - --drain-seconds={{ .Values.drainSeconds }}
            - --log-format=json
            {{- if $secure }}
            - --tls-cert=/etc/feedline/credentials/tls.crt
            - --tls-key=/etc/feedline/credentials/tls.key
            {{- else }}
            - --insecure
            {{- end }}
            {{- range .Values.args }}
            - {{ toJson . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Libraries keep caches there, and the root is read-only.
            - {name: HOME, value: /tmp}
            {{- if $secure }}
            # As variables, these also serve `feedline top` under `kubectl exec`.
            - {name: FEEDLINE_TOKEN_FILE, value: /etc/feedline/credentials/token}
            - {name: FEEDLINE_TLS_CA, value: /etc/feedline/credentials/ca.crt}
            {{- end }}
            {{- if hasKey .Values.serviceAccount.annotations "iam.gke.io/gcp-service-account" }}
            # That identity comes from the metadata host, which TensorFlow workers skip by default.
            - {name: NO_GCE_CHECK, value: "false"}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: health, containerPort: 7071}
            - {name: metrics, containerPort: 9070}
          # The kubelet's gRPC probes do not support TLS, so they use a separate port.
          startupProbe: {grpc: {port: 7071}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 7071}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7071}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.pipelines }}
            - {name: code, mountPath: /etc/feedline/code, readOnly: true}
            {{- end }}
            {{- if $secure }}
            - {name: credentials, mountPath: /etc/feedline/credentials, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        # A pod that exceeds this limit is evicted, so it includes a reserve for partial files.
        - name: scratch
          emptyDir: {sizeLimit: {{ mul .Values.scratchGiB 2 }}Gi}
        - name: tmp
          emptyDir: {}
        {{- if .Values.pipelines }}
        - name: code
          configMap: {name: {{ .Release.Name }}-{{ $code }}}
        {{- end }}
        {{- if $secure }}
        - name: credentials
          secret:
            secretName: {{ .Values.credentials.existingSecret | default (print .Release.Name "-worker") | quote }}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "feedline.selector" . | nindent 14 }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "feedline.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 10%
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "feedline.selector" . | nindent 6 }}
{{- if not .Values.serviceAccount.name }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "feedline.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
