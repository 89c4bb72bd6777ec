{{/* A digest of the code that the release serves. */}}
{{- define "feedline.code" -}}
{{- list .Values.image .Values.pipelines .Values.files .Values.pipelinesPath | toJson | sha256sum | trunc 10 -}}
{{- end -}}

{{- define "feedline.selector" -}}
app.kubernetes.io/name: feedline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "feedline.labels" -}}
{{ include "feedline.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end -}}

{{/* The body of `metadata` for an object that is named after the release. */}}
{{- define "feedline.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "feedline.labels" . | nindent 2 }}
{{- end -}}

{{- define "feedline.job" -}}
feedline/{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end -}}

{{/* A file of queries, with the job selector restricted to this release. Takes (list . path). */}}
{{- define "feedline.queries" -}}
{{- $root := first . -}}
{{- $root.Files.Get (last .) | replace "job=~'feedline.*'" (printf "job='%s'" (include "feedline.job" $root)) -}}
{{- end -}}

{{- define "feedline.checks" -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name) -}}
{{- fail (printf "The release's name, %q, must be a valid Service name: a letter, then letters, digits or dashes." .Release.Name) -}}
{{- end -}}
{{- if or (not (regexMatch ":[^/]+$" .Values.image)) (hasSuffix ":latest" .Values.image) -}}
{{- fail (printf "image is %q. Build deploy/Dockerfile, and specify it with a fixed tag or a digest, so that workers which start later run the same code: --set image=REPOSITORY:TAG" .Values.image) -}}
{{- end -}}
{{- if and .Values.files (or (not .Values.pipelines) (hasKey .Values.files "pipelines.py")) -}}
{{- fail "files is for the modules that pipelines.py imports. Pass pipelines.py itself with --set-file pipelines=pipelines.py" -}}
{{- end -}}
{{- with .Values.autoscaling -}}
{{- if and (ne .mode "fixed") (gt (int .min) (int .max)) -}}
{{- fail (printf "autoscaling.min is %v, which is more than autoscaling.max, %v." .min .max) -}}
{{- end -}}
{{- end -}}
{{- $deployed := lookup "apps/v1" "Deployment" .Release.Namespace .Release.Name -}}
{{- $code := include "feedline.code" . -}}
{{- if ne (dig "spec" "selector" "matchLabels" "feedline/code" $code $deployed) $code -}}
{{- fail (printf "Release %q serves another image or other pipelines, and replacing them would break the jobs that read from it. Install the new code as a second release, and uninstall this release when its jobs have ended. To change only settings, add --reuse-values." .Release.Name) -}}
{{- end -}}
{{- end -}}
