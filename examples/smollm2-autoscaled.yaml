# Scales to zero when idle, and back up on a request through the gateway.
# It needs gateway.enabled in the chart.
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
