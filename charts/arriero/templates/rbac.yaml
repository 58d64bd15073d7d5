{{- define "arriero.rules" -}}
- apiGroups: [arriero.dev]
  resources: [inferenceservices]
  verbs: [list, watch]
- apiGroups: [arriero.dev]
  resources: [inferenceservices/status]
  verbs: [patch]
# Some clusters ask this of whoever sets blockOwnerDeletion. The operator adds no finalizers.
- apiGroups: [arriero.dev]
  resources: [inferenceservices/finalizers]
  verbs: [update]
# Those clusters also ask for delete, of whoever gives a restored object its owner back.
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "arriero.subjects" -}}
- kind: ServiceAccount
  name: {{ include "arriero.operator" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{- $role := print (include "arriero.global" .) "-operator" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "arriero.operator" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "arriero.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "arriero.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  {{- if not .Values.watchNamespaces }}
  {{- include "arriero.rules" . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "arriero.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects: {{- include "arriero.subjects" . | nindent 2 }}
{{- range .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
  labels: {{- include "arriero.labels" $ | nindent 4 }}
rules: {{- include "arriero.rules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
  labels: {{- include "arriero.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects: {{- include "arriero.subjects" $ | nindent 2 }}
{{- end }}
