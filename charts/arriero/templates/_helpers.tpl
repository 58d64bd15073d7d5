{{- define "arriero.operator" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "arriero.selector" -}}
app.kubernetes.io/name: arriero-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "arriero.labels" -}}
{{ include "arriero.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root context and "operator" or "runtime". */}}
{{- define "arriero.image" -}}
{{- $root := index . 0 -}}
{{- $registry := required "No images are published: run `make images REGISTRY=... PUSH=1`, and set image.registry to that registry." $root.Values.image.registry -}}
{{ trimSuffix "/" $registry }}/arriero-{{ index . 1 }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{/* For what is cluster-wide, as releases in two namespaces may have the same name. */}}
{{- define "arriero.global" -}}
{{ .Release.Namespace }}-{{ .Release.Name }}
{{- end }}

{{- define "arriero.servers" -}}
app.kubernetes.io/name: arriero-runtime
app.kubernetes.io/component: server
{{- end }}
