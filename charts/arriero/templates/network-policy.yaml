{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "arriero.operator" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "arriero.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "arriero.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with no peers would let everyone in. */}}
  {{- with $policy.monitoring }}
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: health}]
  {{- end }}
{{- if (.Values.gateway).enabled }}
---
# The gateway reaches every model, so it admits only the peers that may reach models directly.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "arriero.gateway" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "arriero.gatewayLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "arriero.gatewaySelector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- with concat $policy.clients $policy.monitoring }}
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: http}]
  {{- end }}
{{- end }}
{{- range concat $policy.modelNamespaces .Values.watchNamespaces | uniq }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-models
  namespace: {{ quote . }}
  labels: {{- include "arriero.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "arriero.servers" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        {{- with $policy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports: [{port: 8080}, {port: 50051}]
    # The operator asks pods for their progress and adapters. 8081 is the runtime's behind TGI's router.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}
          podSelector:
            matchLabels: {{- include "arriero.selector" $ | nindent 14 }}
      ports: [{port: 8080}, {port: 8081}]
    {{- if ($.Values.gateway).enabled }}
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}
          podSelector:
            matchLabels: {{- include "arriero.gatewaySelector" $ | nindent 14 }}
      ports: [{port: 8080}]
    {{- end }}
    {{- with $policy.monitoring }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8080}]
    {{- end }}
{{- end }}
{{- end }}
