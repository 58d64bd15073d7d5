apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "arriero.operator" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "arriero.labels" . | nindent 4 }}
spec:
  # There is no leader election, so only one may run. Models keep serving while it is down.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "arriero.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "arriero.labels" . | nindent 8 }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "arriero.operator" . }}
      {{- include "arriero.pod" (list . .Values.operator) | nindent 6 }}
      containers:
        - name: operator
          {{- include "arriero.container" (list . .Values.operator) | nindent 10 }}
          args:
            - --health-address=0.0.0.0:8080
            - {{ .Values.runtime.image | default (include "arriero.image" (list . "runtime")) | print "--runtime-image=" | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --startup-seconds={{ int .Values.runtime.startupSeconds }}
            - --unschedulable-seconds={{ int .Values.placement.unschedulableSeconds }}
            - --provision-seconds={{ int .Values.placement.provisionSeconds }}
            {{- range .Values.image.pullSecrets }}
            - {{ print "--image-pull-secret=" . | quote }}
            {{- end }}
            {{- $runtime := .Values.runtime }}
            {{- range $flag, $value := dict "cuda-image" $runtime.cudaImage "tpu-image" $runtime.tpuImage "xla-image" $runtime.xlaImage "hub-endpoint" $runtime.hubEndpoint "gpu-runtime-class" $runtime.gpuRuntimeClass }}
            {{- if $value }}
            - {{ printf "--%s=%s" $flag $value | quote }}
            {{- end }}
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- if not .Values.allowCustomPods }}
            - --no-custom-pods
            {{- end }}
          {{- /* Newer settings are environment variables: an older operator, pinned by image.tag, would refuse an unknown flag. */}}
          {{- $policy := .Values.networkPolicy }}
          {{- $guarded := $policy.guardedNamespaces | default list }}
          {{- if $policy.enabled }}
          {{- $guarded = concat $guarded $policy.modelNamespaces .Values.watchNamespaces }}
          {{- end }}
          env:
            - name: ARRIERO_GUARDED_NAMESPACES
              value: {{ uniq $guarded | join "," | quote }}
            - name: ARRIERO_GATEWAY_ENABLED
              value: {{ (.Values.gateway).enabled | default false | quote }}
          ports:
            - name: health
              containerPort: 8080
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
