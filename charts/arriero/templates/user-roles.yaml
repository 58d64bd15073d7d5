{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "arriero.global" . }}-view
  labels:
    {{- include "arriero.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [arriero.dev]
    resources: [inferenceservices, inferenceservices/scale, inferenceservices/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "arriero.global" . }}-edit
  labels:
    {{- include "arriero.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [arriero.dev]
    resources: [inferenceservices, inferenceservices/scale]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
