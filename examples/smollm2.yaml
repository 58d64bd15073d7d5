# A small model that needs no Hugging Face token.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm2
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
