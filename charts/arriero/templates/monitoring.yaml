{{- if .Values.podMonitor.enabled }}
{{- $labels := merge (include "arriero.labels" . | fromYaml) .Values.podMonitor.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "arriero.operator" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "arriero.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      interval: {{ .Values.podMonitor.interval }}
      # Keeps each series' namespace label, which names the InferenceService's namespace.
      honorLabels: true
{{- if (.Values.gateway).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "arriero.gateway" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "arriero.gatewaySelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-models
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels: {{- include "arriero.servers" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_annotation_arriero_dev_inference_service]
          targetLabel: inference_service
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "arriero.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  arriero.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
