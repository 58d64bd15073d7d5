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
    {{- with $policy.monitoring }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8080}]
    {{- end }}
{{- end }}
{{- end }}
