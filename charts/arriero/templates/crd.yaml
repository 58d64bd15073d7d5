{{- /* A template, because Helm never upgrades what is in a chart's crds/ folder. */ -}}
{{- if .Values.crds.install }}
{{- $crd := .Files.Get "files/inferenceservices.yaml" | fromYaml }}
{{- /* Removing the CRD would delete every InferenceService, and so every model. */}}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false") }}
{{ toYaml $crd }}
{{- end }}
