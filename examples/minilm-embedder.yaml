# An embedder. The model's own files say that it is one, and how it pools.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: minilm
spec:
  model:
    source: hf://sentence-transformers/all-MiniLM-L6-v2
