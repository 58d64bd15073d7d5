{{- define "arriero.rules" -}}
- apiGroups: [arriero.dev]
  resources: [inferenceservices]
  verbs: [list, watch]
- apiGroups: [arriero.dev]
  resources: [inferenceservices/status]
  verbs: [patch]
# Some clusters require this in order to set blockOwnerDeletion. The operator adds no finalizers.
- apiGroups: [arriero.dev]
  resources: [inferenceservices/finalizers]
  verbs: [update]
# Those clusters also require delete in order to set the owner of a restored object.
- apiGroups: [apps]
  resources: [deployments, statefulsets]
  verbs: [get, list, watch, create, patch, delete]
# Needed to stop the particular old pod that blocks a rollout, which may not be the oldest.
- apiGroups: [apps]
  resources: [replicasets/scale]
  verbs: [patch]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [list, watch, create, delete]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch, delete]
# One holds the list of a service's adapters. It is read by name, so the operator lists none.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, create, patch, delete]
# It patches only annotations: to keep a lone replica from being consolidated away, and to have the
# kubelet refresh the list of adapters.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch]
- apiGroups: [""]
  resources: [limitranges, resourcequotas]
  verbs: [list]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
# Only an Event says why a Job's or a StatefulSet's pod was refused.
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
{{- end }}

{{- $name := include "arriero.operator" . }}
{{- $grant := dict "home" .Release.Namespace "account" $name "labels" (include "arriero.labels" .) "name" (print (include "arriero.global" .) "-operator") }}
{{- $rules := include "arriero.rules" . }}
{{- $nodes := `- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}` }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $grant.labels | nindent 4 }}
{{ include "arriero.grant" (merge (dict "rules" (empty .Values.watchNamespaces | ternary (print $nodes "\n" $rules) $nodes)) $grant) }}
{{- $leases := printf `- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [%q], verbs: [get, patch]}` $name }}
{{ include "arriero.grant" (merge (dict "name" (print $name "-lease") "namespace" .Release.Namespace "rules" $leases) $grant) }}
{{- range .Values.watchNamespaces }}
{{ include "arriero.grant" (merge (dict "namespace" . "rules" $rules) $grant) }}
{{- end }}
