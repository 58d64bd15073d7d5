{{- define "arriero.gatewayRules" -}}
- apiGroups: [arriero.dev]
  resources: [inferenceservices]
  verbs: [list, watch]
# To scale a multi-host model, whose replica count is in the status.
- apiGroups: [arriero.dev]
  resources: [inferenceservices/status]
  verbs: [patch]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [list, watch]
- apiGroups: [apps]
  resources: [deployments/scale]
  verbs: [patch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end }}

{{- if (.Values.gateway).enabled }}
{{- $name := include "arriero.gateway" . }}
{{- $grant := dict "home" .Release.Namespace "account" $name "labels" (include "arriero.gatewayLabels" .) }}
{{- $role := print (include "arriero.global" .) "-gateway" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $grant.labels | nindent 4 }}
{{- range .Values.watchNamespaces | default (list "") }}
{{ include "arriero.grant" (merge (dict "name" $role "namespace" . "rules" (include "arriero.gatewayRules" $)) $grant) }}
{{- end }}
{{- range $namespace, $secrets := .Values.gateway.apiKeySecrets }}
{{- /* With no resourceNames, the rule would cover every Secret. */}}
{{- if $secrets }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "get") "resourceNames" $secrets }}
{{ include "arriero.grant" (merge (dict "name" (print $role "-keys") "namespace" $namespace "rules" (toYaml (list $rule))) $grant) }}
{{- end }}
{{- end }}
{{- end }}
