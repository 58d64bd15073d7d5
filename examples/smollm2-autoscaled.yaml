# Sleeps when idle, and wakes on a request through the gateway. Needs the chart's gateway.enabled.
# Add cache.claimName, or every new pod downloads and converts the model again.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm2-autoscaled
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  autoscaling:
    minReplicas: 0
    maxReplicas: 4
    targetConcurrency: 8
    idleSeconds: 300
