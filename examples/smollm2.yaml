# A small model that needs no token and runs on any node.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm2
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  limits:
    maxTotalTokens: 2048
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 2Gi}
