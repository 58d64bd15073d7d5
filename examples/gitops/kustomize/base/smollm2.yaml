apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm2
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    # Pinning a Hub commit means that even a rebuilt cluster serves the same weights.
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
